#pragma once

#include "io/safetensors.h"
#include "ops/quant_format.h"

namespace turnout {

/// By name, the file that has each tensor.
using FileOfTensor = std::map<std::string, const SafetensorsReader*>;

/// A matrix, or a stack of them, that files hold as codes and scales:
///   MXFP4   NAME_blocks u8 [..., out, in / 32, 16], NAME_scales u8 [..., out, in / 32]
///   FP8     NAME F8_E4M3 [..., out, in], NAME_scale_inv with one for each block
///   int4    NAME_packed i32 [..., out, in / 8], NAME_scale with one for each group, NAME_shape
/// A "row" counts on through a stack's matrices.
class QuantizedTensor {
 public:
  /// Finds all such tensors, and refuses any whose parts are missing or misshapen. In `names`, the
  /// parts of each give way to its NAME.
  static std::map<std::string, QuantizedTensor> take_from(FileOfTensor& names,
                                                          const QuantFormat& format);

  const Shape& shape() const { return shape_; }
  /// The type in which memory holds its scales exactly.
  DType scale_type() const;
  const SafetensorsReader& file() const { return *codes_.file; }
  /// Where a row's codes are in that file.
  Index offset_of(Index row) const { return codes_.entry->offset + row * row_bytes(); }

  /// Refuses codes that mean NaN.
  void check_codes(std::span<const std::uint8_t> codes) const;
  /// These fill whole rows, of u8 [rows, row bytes] and of [blocks down, blocks across]. The second
  /// starts at a row that starts a block, and refuses a scale that would give NaN or infinity.
  void read_codes(Index first_row, const Tensor& codes) const;
  void read_scales(Index first_row, const Tensor& scales) const;
  /// Dequantises the elements from `first` on.
  void read(Index first, std::span<float> values) const;

 private:
  struct Part {
    const SafetensorsReader* file = nullptr;
    const SafetensorsReader::Entry* entry = nullptr;
    const std::string* name = nullptr;
  };

  QuantizedTensor(const QuantFormat& format, const std::string& name, FileOfTensor& names);
  Part take(FileOfTensor& names, const std::string& name, std::string_view purpose) const;
  void set_shape(const Part& source, const std::vector<Index>& sizes);
  void read_shape(const Part& part);
  std::vector<Index> matrices_of(std::initializer_list<Index> sizes) const;
  static void check_part(const Part& part, const std::vector<Index>& shape,
                         std::initializer_list<std::string_view> types);

  Index rows() const { return shape_[shape_.ndim() - 2]; }
  Index columns() const { return shape_[shape_.ndim() - 1]; }
  Index row_bytes() const { return format_.row_bytes(columns()); }
  Index blocks_down() const { return ceil_div(rows(), format_.block_rows); }
  Index blocks_across() const { return ceil_div(columns(), format_.block_columns); }
  Index scale_row_of(Index row) const {
    return row / rows() * blocks_down() + row % rows() / format_.block_rows;
  }

  QuantFormat format_;
  Shape shape_;
  Part codes_, scales_;
};

}  // namespace turnout
