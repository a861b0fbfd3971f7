#pragma once

#include "train/dataset.h"
#include "train/engine.h"
#include "train/expert_load.h"

// The losses that a run minimises and reports.

namespace turnout {

struct Losses {
  double cross_entropy = 0;   // Mean over the targets.
  double balance = 0, z = 0;  // Summed over layers, averaged over micro-batches, with no weight.
  Index targets = 0;
  std::vector<LayerLoad> loads{};
};

/// Leaves the gradient of cross_entropy + aux_weight · balance + z_weight · z in the parameters.
Losses compute_gradients(Engine& engine, const Schedule& schedule,
                         std::span<const TokenBatch> batches, const Options& options, Index step);

/// Ends a step for the routers: they keep its counts, and their biases move.
void rebalance_routers(Engine& engine, const std::vector<LayerLoad>& loads, double bias_rate);

/// Only the cross-entropy. `give_up` is asked between passes; after a yes there is no result.
std::optional<Losses> score(Engine& engine, const SequenceRange& sequences, Index microbatch,
                            FunctionRef<bool()> give_up);

}  // namespace turnout
