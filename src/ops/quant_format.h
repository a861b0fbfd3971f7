#pragma once

#include <array>

#include "core/dtype.h"
#include "core/host_device.h"

// Block-wise weight quantisation, for the host and for GPU kernels. A matrix is a code for each
// element and a scale for each block:
//   weight[r, c] = value_of(code[r, c]) · scale[r / block_rows, c / block_columns]
// Blocks at the edges may be partial. Two 4-bit codes share a byte, the earlier in its low half.

namespace turnout {

enum class CodeType : std::uint8_t {
  e2m1,    // MXFP4's floats.
  int4,    // The integer plus 8.
  lloyd4,  // An index into 16 Lloyd-Max levels.
  int8,
  e4m3,  // FP8 with no infinities, as PyTorch's float8_e4m3fn.
};

/// Kernels dequantise runs of this many columns, so a block's width is a multiple of it.
constexpr Index kQuantRun = 32;

struct QuantFormat {
  CodeType code;
  DType scale;  // f32, bf16, or u8 for E8M0, which is 2^(byte - 127).
  Index block_rows, block_columns;

  constexpr bool has_nibbles() const { return code < CodeType::int8; }
  /// Rows of nibbles are padded to whole 32-bit words, as compressed-tensors' are.
  constexpr Index row_bytes(Index columns) const {
    return has_nibbles() ? 4 * ceil_div(columns, 8) : columns;
  }
  bool operator==(const QuantFormat&) const = default;
};

/// The formats of `quantize`. docs/quantization.md has the losses that they were chosen by.
constexpr QuantFormat kQuantized8Bit{CodeType::int8, DType::bf16, 1, 32};
constexpr QuantFormat kQuantized4Bit{CodeType::lloyd4, DType::bf16, 1, 32};

/// As messages and `quantize` call it.
constexpr std::string_view name_of(const QuantFormat& format) {
  switch (format.code) {
    case CodeType::e2m1:
      return "MXFP4";
    case CodeType::int4:
      return "int4";
    case CodeType::lloyd4:
      return "4bit";
    case CodeType::int8:
      return "8bit";
    case CodeType::e4m3:
      return "FP8";
  }
  return {};
}

/// A 4-bit code's value is levels[code] · unit. Levels are bytes, so that one shuffle looks up a
/// vector of them.
struct NibbleLevels {
  std::array<std::int8_t, 16> levels;
  float unit;
};

constexpr NibbleLevels nibble_levels(CodeType code) {
  if (code == CodeType::e2m1)
    return {{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 0.5F};
  if (code == CodeType::int4) return {{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}, 1};
  // These minimise the squared error on blocks of 32 normal values whose largest is scaled to -128,
  // with a level held at 0.
  return {{-128, -102, -82, -65, -50, -37, -24, -12, 0, 12, 25, 39, 53, 69, 88, 112}, 1};
}

/// The codes 0x7f and 0xff mean NaN, and no kernel is given them.
constexpr float value_of_e4m3(std::uint8_t code) {
  const std::uint32_t magnitude = code & 0x7fU;
  const float value = magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F
                                    : std::bit_cast<float>((magnitude << 20) + (120U << 23));
  return code >= 0x80 ? -value : value;
}

constexpr float value_of_e8m0(std::uint8_t exponent) {
  return exponent == 0 ? 0x1p-127F : std::bit_cast<float>(std::uint32_t{exponent} << 23);
}

constexpr float value_of_code(CodeType type, std::uint8_t code) {
  if (type == CodeType::e4m3) return value_of_e4m3(code);
  if (type == CodeType::int8) return static_cast<std::int8_t>(code);
  const NibbleLevels table = nibble_levels(type);
  return static_cast<float>(table.levels[code]) * table.unit;
}

/// Element `index` of an array of scales.
TURNOUT_HOST_DEVICE float scale_at(const void* scales, DType type, Index index) {
  if (type == DType::u8) return value_of_e8m0(static_cast<const std::uint8_t*>(scales)[index]);
  return type == DType::bf16 ? static_cast<const Bf16*>(scales)[index].widen()
                             : static_cast<const float*>(scales)[index];
}

}  // namespace turnout
