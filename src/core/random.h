#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include "core/integers.h"

namespace turnout {

/// Random numbers as a pure function of (seed, step, purpose, index). With no state to advance,
/// threads, layouts and resumes cannot change them.
class RandomStream {
 public:
  RandomStream(std::uint64_t seed, Index step, std::string_view purpose);

  std::uint64_t bits(Index index) const;
  /// In [0, 1).
  double uniform(Index index) const;
  /// Two independent standard normal numbers.
  std::pair<float, float> normal_pair(Index index) const;
  /// Where a random permutation of [0, size) sends `index`.
  Index permuted(Index index, Index size) const;

 private:
  std::uint64_t key_;
};

}  // namespace turnout
