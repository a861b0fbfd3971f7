#include "planner/expert_copies.h"

#include "nn/moe/expert_copies.h"

namespace turnout {

Index default_expert_copies(const RunPlan& plan) {
  const RunShape& shape = plan.shape();
  const EngineOptions& options = shape.engine;
  const MoeSpec& moe = plan.spec().moe;
  const auto& layers = plan.graph().expert_parallel_layers;
  if (options.purpose != Purpose::train || layers.empty() ||
      moe.router.training.force == RoutingOptions::Force::balance) {
    return 0;
  }
  const Index layer = *layers.begin(), ranks = plan.layout().mesh.size(Axis::expert);

  // An expert gets at most one route from each of the group's tokens, and even a busy one seldom
  // from more than a quarter of them.
  const Index tokens =
      shape.microbatches * shape.microbatch * options.positions * ranks / plan.layout().context;
  const Index cost = options.expert_copy_cost.value_or(copy_cost_in_routes(
      plan.parameters(), layer, options.precision, options.backend->memory().traits.device));
  if (tokens / 4 <= cost) return 0;

  // If top_k experts take every route, a rank's share is top_k / ranks of them, which may straddle
  // one more. But the room is kept to about half of a rank's own experts.
  return std::min(ceil_div(moe.top_k, ranks) + 1,
                  ceil_div(plan.parameters().experts_per_rank(layer), 2));
}

}  // namespace turnout
