#pragma once

#include <span>

#include "core/integers.h"

namespace turnout {

/// They act as transformers' logits processors do, and in its order.
struct SamplingConfig {
  double repetition_penalty = 1;
  double temperature = 0;  // 0 takes the likeliest token.
  Index top_k = 0;         // 0 keeps all.
  double top_p = 1, min_p = 0;
};

/// Draws the token after `earlier`, by inverting the cumulative weights of the likeliest tokens at
/// `uniform`, which is in [0, 1). The logits are finite.
Index sample(std::span<const float> logits, std::span<const Index> earlier,
             const SamplingConfig& config, double uniform);

}  // namespace turnout
