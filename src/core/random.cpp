#include "core/random.h"

#include <bit>

namespace turnout {

// A Feistel network permutes the next power of four; values outside the range go round again.
Index CounterRng::permuted(Index index, Index size) const {
  constexpr int kRounds = 6;
  const int half = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(size)) + 1) / 2;
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  do {
    std::uint64_t high = static_cast<std::uint64_t>(index) >> half;
    std::uint64_t low = index & mask;
    for (int round = 0; round < kRounds; ++round) {
      high = std::exchange(low, high ^ (mix(bits(round), low) & mask));
    }
    index = static_cast<Index>(high << half | low);
  } while (index >= size);
  return index;
}

}  // namespace turnout
