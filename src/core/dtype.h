#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

#include "core/integers.h"

namespace turnout {

/// Kernels compute on the first two. i64 holds ids and counts, f64 a total, and the last two the
/// codes of quantised values.
enum class DType : std::uint8_t { f32, bf16, i64, f64, u8, u16 };

struct DTypeTraits {
  std::string_view name;
  Index bytes;
};

/// The switch has no default, so a new element type does not compile until it has its row.
constexpr DTypeTraits traits_of(DType dtype) {
  switch (dtype) {
    case DType::f32:
      return {"f32", 4};
    case DType::bf16:
      return {"bf16", 2};
    case DType::i64:
      return {"i64", 8};
    case DType::f64:
      return {"f64", 8};
    case DType::u8:
      return {"u8", 1};
    case DType::u16:
      return {"u16", 2};
  }
  return {};
}

constexpr Index size_of(DType dtype) { return traits_of(dtype).bytes; }
constexpr std::string_view name_of(DType dtype) { return traits_of(dtype).name; }

/// The upper half of a float.
struct Bf16 {
  std::uint16_t bits;

  /// Rounds to nearest, ties to even. NaN stays NaN.
  static constexpr Bf16 round(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const bool is_nan = (wide & 0x7fffffffU) > 0x7f800000U;
    const std::uint32_t rounded = is_nan ? wide | 0x00400000U : wide + 0x7fffU + ((wide >> 16) & 1);
    return {static_cast<std::uint16_t>(rounded >> 16)};
  }

  constexpr float widen() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
};

}  // namespace turnout
