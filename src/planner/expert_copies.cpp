#include "planner/expert_copies.h"

#include <cmath>

namespace turnout {
namespace {

// A rank's FLOP/s. They are round figures and not the forecast's, because the cost decides bits,
// which must not depend on the threads.
constexpr double kNominalCpuFlops = 1e12, kNominalGpuFlops = 400e12;
// A frozen weight travels only to a rank that did not hold it, and is taken to stay for so many
// steps.
constexpr Index kStepsOnOneRank = 4;

}  // namespace

// A route takes 2 FLOPs for each element of the matrices, in each of the forward pass, the input
// gradient and any weight gradient. Adapters' FLOPs are left out.
Index expert_copy_cost(const Parameters& parameters, Index expert_ranks,
                       const PlannerConfig& config, const Resources& resources) {
  Index flops = 0, bytes = 0;
  const auto add = [&](const Parameter& stack) {
    if (!stack.is_per_expert()) return;
    const Index elements = stack.shape.elements() / stack.shape[0];
    if (is_expert_matrix(stack.role)) flops += (stack.is_trained() ? 6 : 4) * elements;
    if (stack.quantized) return;
    const Index value = elements * size_of(stack.dtype(config.precision));
    bytes += stack.is_trained() ? value + elements * size_of(DType::f32) : value / kStepsOnOneRank;
  };
  std::ranges::for_each(parameters.all(), add);
  std::ranges::for_each(parameters.codes_and_scales(), add);
  if (flops == 0) return 0;
  const Speeds speeds = resources.speeds(config);
  const Link& link =
      expert_ranks <= speeds.ranks_per_node ? speeds.within_node : speeds.between_nodes;
  const double rate =
      resources.gpu && !resources.experts_on_host ? kNominalGpuFlops : kNominalCpuFlops;
  const double routes = static_cast<double>(bytes) / link.bytes * rate / static_cast<double>(flops);
  return std::llround(std::clamp(routes, 1.0, 0x1p30));
}

Index default_expert_copies(const RunPlan& plan, const PlannerConfig& config,
                            const Resources& resources) {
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
  const Index cost = config.parallel.expert_copy_cost.value_or(
      expert_copy_cost(plan.parameters(), ranks, config, resources));
  if (tokens / 4 <= cost) return 0;

  // If top_k experts take every route, a rank's share is top_k / ranks of them, which may straddle
  // one more. But the room is kept to about half of a rank's own experts.
  return std::min(ceil_div(moe.top_k, ranks) + 1,
                  ceil_div(plan.parameters().experts_per_rank(layer), 2));
}

}  // namespace turnout
