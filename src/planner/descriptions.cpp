#include "planner/descriptions.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "io/text.h"

namespace turnout {

std::vector<Index> layers_by_part(const RunPlan& plan) {
  const Pipeline& pipeline = plan.layout().pipeline;
  std::vector<Index> counts(pipeline.parts());
  for (Index layer = 0; layer < plan.spec().layer_count(); ++layer) {
    ++counts[pipeline.part_of_layer(layer)];
  }
  return counts;
}

std::string describe_mesh(const Layout& layout) {
  return layout.mesh.to_string() +
         (layout.context > 1 ? fmt::format(" context={}", layout.context) : "");
}

std::string describe_speeds(const Speeds& speeds, Index ranks) {
  const auto gbits = [](const Link& link) { return format_figure(link.bytes * 8 / 1e9, 4); };
  const Index on_node = std::min(speeds.ranks_per_node, ranks);
  std::vector<std::string> facts{fmt::format("{} at {} GFLOP/s", speeds.name,
                                             format_figure(speeds.processor.gemm_flops / 1e9, 4))};
  if (on_node > 1) {
    facts.push_back(
        fmt::format("{} Gbit/s within a node of {} ranks", gbits(speeds.within_node), on_node));
  }
  if (on_node < ranks) {
    facts.push_back(fmt::format("{} Gbit/s between {}", gbits(speeds.between_nodes),
                                on_node > 1 ? "nodes" : "ranks"));
  }
  return fmt::format("{}", fmt::join(facts, ", "));
}

std::string describe_layout(const RunPlan& plan) {
  const Layout& layout = plan.layout();
  const Pipeline& pipeline = layout.pipeline;
  std::vector<std::string> facts{
      describe_mesh(layout),
      fmt::format("micro-batches: {} of {} x {} for each rank", plan.shape().microbatches,
                  plan.shape().microbatch, plan.shape().engine.positions)};
  if (pipeline.stages > 1) {
    facts.push_back(fmt::format("{}{} with layers {}", pipeline.chunks > 1 ? "interleaved " : "",
                                pipeline.zero_bubble ? "zero_bubble" : "1f1b",
                                fmt::join(layers_by_part(plan), ",")));
  }
  if (!plan.graph().expert_parallel_layers.empty()) {
    facts.push_back(fmt::format(
        "{}, {}", layout.dispatcher == Dispatcher::all_gather ? "all_gather" : "all_to_all",
        pipeline.overlap ? "overlapped" : "not overlapped"));
    if (layout.expert_copies > 0)
      facts.push_back(fmt::format("expert_copies={}", layout.expert_copies));
  }
  if (layout.experts_on_host) {
    const bool overlaps = pipeline.overlap && plan.graph().expert_parallel_layers.empty();
    facts.push_back(
        fmt::format("experts on the CPU, {}", overlaps ? "overlapped" : "not overlapped"));
  }
  return fmt::format("layout: {}", fmt::join(facts, "; "));
}

std::string describe_quantization(const RunPlan& plan) {
  std::map<std::string_view, Index> elements;
  for (const Parameter& parameter : plan.parameters().all()) {
    if (parameter.quantized)
      elements[name_of(parameter.quantized->format)] += parameter.shape.elements();
  }
  std::vector<std::string> shares;
  shares.reserve(elements.size());
  for (const auto& [format, count] : elements) {
    shares.push_back(fmt::format("{}% of the parameters in {}",
                                 format_figure(100 * static_cast<double>(count) /
                                               static_cast<double>(plan.parameters().count())),
                                 format));
  }
  return shares.empty() ? "" : fmt::format("quantised: {}", fmt::join(shares, ", "));
}

}  // namespace turnout
