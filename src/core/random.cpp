#include "core/random.h"

#include <bit>
#include <cmath>
#include <numbers>

namespace turnout {
namespace {

// SplitMix64's step and finaliser. Stored runs depend on these values staying as they are.
std::uint64_t mix(std::uint64_t key, std::uint64_t counter) {
  std::uint64_t x = key + (counter + 1) * 0x9e3779b97f4a7c15ULL;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

}  // namespace

RandomStream::RandomStream(std::uint64_t seed, Index step, std::string_view purpose)
    : key_(mix(mix(0, seed), step)) {
  for (const char letter : purpose) key_ = mix(key_, static_cast<unsigned char>(letter));
}

std::uint64_t RandomStream::bits(Index index) const { return mix(key_, index); }

double RandomStream::uniform(Index index) const {
  return static_cast<double>(bits(index) >> 11) * 0x1p-53;
}

std::pair<float, float> RandomStream::normal_pair(Index index) const {
  const std::uint64_t both = bits(index);
  const float above_zero = static_cast<float>((both >> 32) + 1) * 0x1p-32F;
  const float turn = static_cast<float>(both & 0xffffffU) * 0x1p-24F;
  const float radius = std::sqrt(-2 * std::log(above_zero));
  const float angle = 2 * std::numbers::pi_v<float> * turn;
  return {radius * std::cos(angle), radius * std::sin(angle)};
}

// A Feistel network permutes the next power of four; values outside the range go round again.
Index RandomStream::permuted(Index index, Index size) const {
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
