#pragma once

#include <vector>
#include "core/integers.h"

namespace turnout {

/// A rotary position embedding (RoPE), with any scaling for longer contexts. At position p, pair i
/// of n is rotated by the angle p · frequency_scales[i] · theta^(-i / n), and multiplied by
/// `amplitude`.
struct RopeSpec {
  double theta = 0;
  std::vector<double> frequency_scales{};
  double amplitude = 1;

  /// How many elements of a head are rotated.
  Index dim() const { return 2 * std::ssize(frequency_scales); }
  std::vector<float> frequencies() const;
  bool operator==(const RopeSpec&) const = default;
};

}  // namespace turnout
