#pragma once

#include <algorithm>
#include <cstdint>

namespace turnout {

/// The type of every size, offset and count. Rows times width passes 2^31 in real models.
using Index = std::int64_t;

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index unit) { return ceil_div(value, unit) * unit; }

/// The piece size that cuts `total` into the fewest near-equal pieces of at most `most`, rounded up
/// to a multiple of `unit`.
constexpr Index even_piece(Index total, Index most, Index unit) {
  return total == 0 ? unit : round_up(ceil_div(total, ceil_div(total, most)), unit);
}

constexpr Index largest_divisor(Index number, Index at_most) {
  Index divisor = std::clamp<Index>(at_most, 1, number);
  while (number % divisor != 0) --divisor;
  return divisor;
}

}  // namespace turnout
