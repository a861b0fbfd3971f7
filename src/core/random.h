#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>
#include <utility>

#include "core/host_device.h"
#include "core/integers.h"

namespace turnout {

/// Random numbers as a pure function of (seed, step, purpose, index). With no state to advance,
/// threads, layouts and resumes cannot change them.
class CounterRng {
 public:
  constexpr CounterRng(std::uint64_t seed, Index step, std::string_view purpose)
      : key_(mix(mix(0, seed), step)) {
    for (const char letter : purpose) key_ = mix(key_, static_cast<unsigned char>(letter));
  }

  constexpr std::uint64_t bits(Index index) const { return mix(key_, index); }
  /// A uniform number in [0, 1).
  constexpr double uniform(Index index) const {
    return static_cast<double>(bits(index) >> 11) * 0x1p-53;
  }
  /// Two independent standard normal numbers, by the Box-Muller transform.
  TURNOUT_HOST_DEVICE std::pair<float, float> normal_pair(Index index) const {
    const std::uint64_t both = bits(index);
    const float above_zero = static_cast<float>((both >> 32) + 1) * 0x1p-32F;
    const float turn = static_cast<float>(both & 0xffffffU) * 0x1p-24F;
    const float radius = std::sqrt(-2 * std::log(above_zero));
    const float angle = 2 * std::numbers::pi_v<float> * turn;
    return {radius * std::cos(angle), radius * std::sin(angle)};
  }
  /// Where a random permutation of [0, size) sends `index`.
  Index permuted(Index index, Index size) const;

 private:
  // SplitMix64's step and finaliser. Stored runs depend on these values staying as they are.
  static constexpr std::uint64_t mix(std::uint64_t key, std::uint64_t counter) {
    std::uint64_t x = key + (counter + 1) * 0x9e3779b97f4a7c15ULL;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    return x ^ (x >> 31);
  }

  std::uint64_t key_;
};

}  // namespace turnout
