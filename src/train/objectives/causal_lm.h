#pragma once

#include <numeric>

#include "train/objectives/objective.h"

namespace turnout {

/// Next-token prediction: each target's cross-entropy is a term.
class CausalLm final : public Objective {
 public:
  Index terms_in(const TokenBatch& batch) const override { return batch.target_count; }
  void add_terms(const TokenBatch& /*batch*/, std::span<const float> losses,
                 std::span<double> sums) const override {
    sums[0] += std::accumulate(losses.begin(), losses.end(), 0.0);
  }
};

}  // namespace turnout
