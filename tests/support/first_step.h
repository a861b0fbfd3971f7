#pragma once

#include "comm/collectives.h"
#include "train/losses.h"
#include "train/objectives/causal_lm.h"

namespace turnout::testing {

/// Collective. `compute_gradients` for a first step of next-token prediction, with no trainer.
inline Losses first_step(Engine& engine, const Schedule& schedule,
                         std::span<const TokenBatch> batches, const LossConfig& config) {
  const auto sum = [&](std::vector<double>& values) { all_reduce_sum(engine.comm(), values, ""); };
  StepBatches counted{batches, count_targets(engine, batches, CausalLm())};
  sum(counted.counts);
  return compute_gradients(engine, schedule, counted, config, 0, 1, CausalLm(), sum);
}

}  // namespace turnout::testing
