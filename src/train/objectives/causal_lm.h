#pragma once

#include "data/corpus.h"
#include "run/metrics/expert_load.h"
#include "runtime/engine.h"
#include "settings/resolve.h"

// The losses that a run minimises and reports. All of these are collective, and give every rank
// the results for the whole batch.

namespace turnout {

struct Losses {
  double cross_entropy = 0;   // Mean over the targets.
  std::vector<double> mtp{};  // The same, for each MTP depth from 1.
  // The routers' losses: summed over layers, averaged over micro-batches, and not yet weighted.
  double auxiliary = 0, z = 0;
  double gradient_norm = 0;
  Index targets = 0, tokens = 0;
  std::vector<LayerLoad> loads{};
};

/// Leaves in the parameters the gradient of
/// cross_entropy + mtp_weight · mean(mtp) + aux_weight · auxiliary + z_weight · z.
Losses compute_gradients(Engine& engine, const Schedule& schedule,
                         std::span<const TokenBatch> batches, const LossConfig& config, Index seed,
                         Index step);

/// Ends a step for the routers: they keep its counts, and their biases move.
void rebalance_routers(Engine& engine, const std::vector<LayerLoad>& loads, double bias_rate);

/// Computes only the cross-entropy. `give_up` is asked between passes, and all ranks must answer
/// alike; after a yes, or once the engine's guard has refused tokens, there is no result.
std::optional<Losses> score(Engine& engine, const Sequences& sequences, Index microbatch,
                            FunctionRef<bool()> give_up);

}  // namespace turnout
