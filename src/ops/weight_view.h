#pragma once

#include <vector>

#include "core/tensor.h"
#include "ops/quant_format.h"

namespace turnout {

/// Some rows of each expert's quantised matrix.
struct QuantizedRows {
  Tensor codes;   // u8 [experts, rows, row bytes]
  Tensor scales;  // [experts, blocks down, blocks across]
  /// On the CPU, optionally i64 [experts]: the address of each expert's codes, which may be in a
  /// mapped file. `codes` then gives only their shape.
  Tensor addresses{};

  Index rows() const { return codes.size(1); }
  const std::uint8_t* codes_of(Index expert) const {
    return addresses ? std::bit_cast<const std::uint8_t*>(addresses.data<Index>()[expert])
                     : codes.row<std::uint8_t>(expert);
  }
};

/// A stack of matrices [experts, out, in] as a GEMM reads it: a tensor, or quantised values that
/// the GEMM dequantises as it goes. The default view is absent.
class WeightView {
 public:
  WeightView() = default;
  WeightView(const Tensor& dense) : dense_(dense) {}
  /// Each matrix is the parts' rows end to end, and each part starts its own blocks, because fused
  /// projections are quantised one by one. Values are rounded to `dtype`.
  WeightView(const QuantFormat& format, std::vector<QuantizedRows> parts, Index columns,
             DType dtype);

  explicit operator bool() const { return dense_ || is_quantized(); }
  bool is_quantized() const { return !parts_.empty(); }
  DType dtype() const { return is_quantized() ? dtype_ : dense_.dtype(); }
  Shape shape() const;
  Index size(int axis) const { return shape()[axis]; }
  WeightView transposed() const;

  /// Only if it is not quantised.
  const Tensor& dense() const;

  // The rest describes a quantised one as it is stored, whether or not the view is transposed.
  const QuantFormat& format() const { return format_; }
  const std::vector<QuantizedRows>& parts() const { return parts_; }
  const Shape& stored_shape() const { return stored_shape_; }
  bool is_transposed() const { return is_transposed_; }

 private:
  Tensor dense_;
  QuantFormat format_{};
  std::vector<QuantizedRows> parts_;
  Shape stored_shape_;
  DType dtype_ = DType::f32;
  bool is_transposed_ = false;
};

}  // namespace turnout
