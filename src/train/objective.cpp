#include "train/objective.h"

#include <algorithm>
#include <numeric>

namespace turnout {
namespace {

double summed_loss(const PassState& state) {
  const float* losses = state.token_losses.data<float>();
  return std::accumulate(losses, losses + state.token_losses.size(0), 0.0);
}

double share_of(Index count) { return 1 / static_cast<double>(std::max<Index>(count, 1)); }

}  // namespace

Losses compute_gradients(Engine& engine, const Schedule& schedule,
                         std::span<const TokenBatch> batches, const Options& options, Index step) {
  Losses losses;
  for (const TokenBatch& batch : batches) losses.targets += batch.target_count;
  const double per_target = share_of(losses.targets);
  const double per_batch = share_of(std::ssize(batches));
  const LossWeights weights{static_cast<float>(per_target),
                            static_cast<float>(options.aux_weight * per_batch),
                            static_cast<float>(options.z_weight * per_batch)};
  const StepInputs inputs{weights, static_cast<std::uint64_t>(options.seed), step};
  engine.execute(schedule, batches, Purpose::train, inputs, [&](const PassState& state) {
    losses.cross_entropy += per_target * summed_loss(state);
    add_loads(state, losses.loads);
    for (const LayerLoad& load : losses.loads) {
      const Tensor& of_layer = state.blocks[load.layer].feed_forward.routing.report.losses;
      losses.balance += per_batch * of_layer.data<float>()[kBalanceLoss];
      losses.z += per_batch * of_layer.data<float>()[kZLoss];
    }
  });
  return losses;
}

void rebalance_routers(Engine& engine, const std::vector<LayerLoad>& loads, double bias_rate) {
  for (const LayerLoad& load : loads) {
    std::ranges::copy(load.counts, engine.route_counts().row<Index>(load.layer));
  }
  if (bias_rate > 0) engine.update_router_biases(bias_rate);
}

std::optional<Losses> score(Engine& engine, const SequenceRange& sequences, Index microbatch,
                            FunctionRef<bool()> give_up) {
  const Schedule schedule = forward_schedule(engine.layers(), 1);
  Losses losses;
  for (Index done = 0; done < sequences.count; done += microbatch) {
    if (done > 0 && give_up()) return std::nullopt;
    TokenBatch batch;
    for (Index i = done; i < std::min(done + microbatch, sequences.count); ++i) {
      sequences.corpus->append(sequences.first + i, batch);
    }
    losses.targets += batch.target_count;
    engine.execute(schedule, {&batch, 1}, Purpose::score, {},
                   [&](const PassState& state) { losses.cross_entropy += summed_loss(state); });
  }
  losses.cross_entropy *= share_of(losses.targets);
  return losses;
}

}  // namespace turnout
