#pragma once

#include "data/corpus.h"
#include "run/metrics/metrics_log.h"
#include "runtime/engine.h"
#include "settings/resolve.h"
#include "train/objectives/objective.h"

// The losses that a run minimises and reports. All of these but `count_targets` are collective, and
// give every rank the results for the whole batch.

namespace turnout {

struct Losses {
  double loss = 0;            // The mean of the objective's terms.
  NamedMetrics metrics{};     // The objective's.
  std::vector<double> mtp{};  // The mean cross-entropy of each MTP depth from 1.
  // The routers' losses: summed over layers, averaged over micro-batches, and not yet weighted.
  double auxiliary = 0, z = 0;
  double gradient_norm = 0;
  Index targets = 0, tokens = 0;
  std::vector<LayerLoad> loads{};
};

/// This rank's share of a step's counts: the objective's terms, and the targets by MTP depth.
std::vector<double> count_targets(const Engine& engine, std::span<const TokenBatch> batches,
                                  const Objective& objective);

/// A rank's micro-batches of a step.
struct StepBatches {
  std::span<const TokenBatch> batches;
  std::vector<double> counts;  // `count_targets`, summed over the ranks.
};

/// Leaves in the parameters the gradient of
/// loss + mtp_weight · mean(mtp) + aux_weight · auxiliary + z_weight · z.
/// It calls `sum_over_ranks` once, after the passes, so that other values can share that
/// collective.
Losses compute_gradients(Engine& engine, const Schedule& schedule, const StepBatches& step_batches,
                         const LossConfig& config, Index seed, Index step,
                         const Objective& objective,
                         FunctionRef<void(std::vector<double>&)> sum_over_ranks);

/// Ends a step for the routers: they keep its counts, and their biases move.
void rebalance_routers(Engine& engine, const std::vector<LayerLoad>& loads, double bias_rate);

/// Forward passes over some sequences.
struct Scoring {
  Sequences sequences;
  Index microbatch;
  std::string task{};  // For a progress bar, if it is to have one.
  /// Asked between passes. All ranks must answer alike.
  std::function<bool()> give_up = [] { return false; };
};

/// Gives `read` each of this rank's micro-batches with its tokens' losses, on the last pipeline
/// stage. It begins at sequence `first`, and returns where it ended: early if it gave up, or if the
/// engine's guard refused tokens, which makes the last losses void.
Index read_token_losses(Engine& engine, const Scoring& scoring, Index first,
                        FunctionRef<void(const TokenBatch&, std::span<const float>)> read);

/// Computes only the objective's loss and metrics. There is no result if that ends early.
std::optional<Losses> score(Engine& engine, const Scoring& scoring, const Objective& objective);

}  // namespace turnout
