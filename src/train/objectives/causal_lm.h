#pragma once

#include "data/dataset.h"
#include "run/metrics/expert_load.h"
#include "runtime/engine.h"

// The losses that a run minimises and reports. All of these are collective, and give every rank
// the results for the whole batch.

namespace turnout {

struct Losses {
  double cross_entropy = 0;   // Mean over the targets.
  std::vector<double> mtp{};  // Likewise, for each depth from 1.
  double balance = 0, z = 0;  // Summed over layers, averaged over micro-batches, with no weight.
  double gradient_norm = 0;
  Index targets = 0, tokens = 0;
  std::vector<LayerLoad> loads{};
};

/// Leaves in the parameters the gradient of
/// cross_entropy + mtp_weight · mean(mtp) + aux_weight · balance + z_weight · z.
Losses compute_gradients(Engine& engine, const Schedule& schedule,
                         std::span<const TokenBatch> batches, const Options& options, Index step);

/// Ends a step for the routers: they keep its counts, and their biases move.
void rebalance_routers(Engine& engine, const std::vector<LayerLoad>& loads, double bias_rate);

/// Only the cross-entropy. `give_up` is asked between passes, and all ranks must answer alike;
/// after a yes, or once the engine's guard has refused tokens, there is no result.
std::optional<Losses> score(Engine& engine, const Sequences& sequences, Index microbatch,
                            FunctionRef<bool()> give_up);

}  // namespace turnout
