#include <fmt/ranges.h>

#include <algorithm>

#include "core/plural.h"
#include "io/text.h"
#include "nn/moe/token_dispatcher.h"
#include "planner/fit.h"

namespace turnout {
namespace {

void warn_of_replicas(const RunPlan& plan, const Log& log) {
  constexpr Index kAlwaysLarge = Index{1} << 24;
  constexpr std::size_t kMostNamed = 3;
  const Index large = std::min(plan.parameters().count() / 100, kAlwaysLarge);
  std::vector<const Parameter*> left;
  std::vector<Index> bytes_on_stage(plan.layout().pipeline.stages);
  const EngineOptions& options = plan.shape().engine;
  const auto bytes_of = [&](const Parameter& parameter) {
    if (parameter.quantized)
      return parameter.quantized->format.row_bytes(parameter.shape.elements());
    const Index gradient = options.purpose == Purpose::train && parameter.is_trained() ? 4 : 0;
    return parameter.shape.elements() * (size_of(parameter.dtype(options.precision)) + gradient);
  };
  for (const Parameter& parameter : plan.parameters().all()) {
    if (parameter.sharding.origin != Sharding::Origin::filled ||
        parameter.placement.replicas() == 1 || parameter.shape.elements() < large) {
      continue;
    }
    left.push_back(&parameter);
    bytes_on_stage[parameter.placement.stage()] += bytes_of(parameter);
  }
  if (left.empty()) return;
  std::ranges::stable_sort(left, std::greater{}, [&](const auto* each) { return bytes_of(*each); });
  std::vector<std::string> named;
  for (std::size_t i = 0; i < std::min(left.size(), kMostNamed); ++i) {
    named.push_back(fmt::format("{} ({})", left[i]->name, format_bytes(bytes_of(*left[i]))));
  }
  if (left.size() > kMostNamed)
    named.push_back(fmt::format("and {} more", left.size() - kMostNamed));
  log.warning(
      "[sharding] leaves large tensors replicated, which costs a rank up to {}: {}; name "
      "them, or set sharding_fill=default",
      format_bytes(std::ranges::max(bytes_on_stage)), fmt::join(named, ", "));
}

Index ranks_without_experts(const RunPlan& plan) {
  Index most = 0;
  for (const Index layer : plan.graph().expert_parallel_layers) {
    const ExpertSplit split{layer, plan.spec().moe.experts,
                            plan.parameters().experts_per_rank(layer)};
    most = std::max(most, plan.layout().mesh.size(Axis::expert) - split.expert_ranks());
  }
  return most;
}

void warn_of_idle_settings(const RunPlan& plan, const Log& log) {
  const Layout& layout = plan.layout();
  for (const auto& [pattern, spec] : layout.sharding.patterns) {
    for (const Axes& axes : spec) {
      const auto lone =
          std::ranges::find(axes, 1, [&](Axis axis) { return layout.mesh.size(axis); });
      if (lone == axes.end() || layout.mesh.ranks() == 1) continue;
      log.warning(
          "sharding: '{0}' splits over {1}, which has one rank, so nothing is "
          "split there; set mesh.{1}",
          pattern, name_of(*lone));
    }
  }
  const auto is_quantized_here = [](const Parameter& each) {
    return each.quantized && !each.quantized->is_published;
  };
  if (plan.spec().quantization.experts &&
      std::ranges::none_of(plan.parameters().all(), is_quantized_here)) {
    log.warning(
        "quantize does nothing, because the experts' files are low-bit already; it takes "
        "a bf16 copy of the model");
  }
  if (layout.pipeline.zero_bubble && layout.pipeline.stages == 1) {
    log.warning("pipeline.schedule=zero_bubble only takes memory without mesh.stage");
  }
  if (layout.pipeline.overlap && !layout.experts_on_host &&
      plan.graph().expert_parallel_layers.empty()) {
    log.warning("overlap has no all-to-all to hide, because no layer is expert-parallel");
  }
}

}  // namespace

void log_layout_warnings(const RunPlan& plan, const HardwareConfig& hardware,
                         const Resources& resources, const Log& log) {
  warn_of_replicas(plan, log);
  warn_of_idle_settings(plan, log);
  if (const Index idle = ranks_without_experts(plan); idle > 0) {
    log.warning(
        "{} over mesh.expert={} would leave {} of those ranks with none; a divisor of "
        "{} would share them evenly",
        plural(plan.spec().moe.experts, "expert"), plan.layout().mesh.size(Axis::expert), idle,
        plan.spec().moe.experts);
  }
  if (plan.fullest().peak() <= resources.memory_limit &&
      plan.worst_case_bytes() > resources.memory_limit) {
    log.warning(
        "the worst routing would need {} on a rank, but {}; if routing comes to need more "
        "than that, the run saves and stops",
        format_bytes(plan.worst_case_bytes()), limit_of(hardware, resources));
  }
}

}  // namespace turnout
