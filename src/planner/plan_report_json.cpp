#include "io/json.h"
#include "planner/descriptions.h"
#include "planner/layout_flags.h"
#include "planner/plan_report.h"

namespace turnout {
namespace {

Json json_of(const Parameter& parameter) {
  Json spec = Json::array();
  for (const Axes& axes : parameter.sharding.spec) {
    Json& names = spec.emplace_back(Json::array());
    for (const Axis axis : axes) names.push_back(name_of(axis));
  }
  const std::string& pattern = parameter.sharding.pattern;
  return {{"name", parameter.name},
          {"shape", std::vector(parameter.shape.begin(), parameter.shape.end())},
          {"spec", std::move(spec)},
          {"origin", name_of(parameter.sharding.origin)},
          {"pattern", pattern.empty() ? Json() : Json(pattern)},
          {"stage", parameter.placement.stage()},
          {"trained", parameter.is_trained()},
          {"quantized", parameter.quantized ? Json(name_of(parameter.quantized->format)) : Json()}};
}

Json json_of(const RankMemory& memory) {
  return {{"parameters", memory.parameters},
          {"weights_bytes", memory.weights},
          {"gradients_bytes", memory.gradients},
          {"optimizer_bytes", memory.optimizer},
          {"activations_bytes", memory.activations},
          {"buffers_bytes", memory.buffers},
          {"process_bytes", memory.process},
          {"peak_bytes", memory.peak()},
          {"worst_case_activations_bytes", memory.activations + memory.worst_activations},
          {"worst_case_buffers_bytes", memory.buffers + memory.worst_buffers},
          {"worst_case_bytes", memory.worst_case()}};
}

Json json_of(const Forecast& forecast, const PlanFindings& findings) {
  const std::optional<double> seconds = findings.seconds_in_all(forecast);
  return {{"step_s", forecast.seconds},
          {"tokens_per_s", findings.tokens_per_second(forecast)},
          {"days", seconds ? Json(*seconds / kSecondsInDay) : Json()}};
}

Json json_of(const Speeds& speeds) {
  return {{"name", speeds.name},
          {"gflops", speeds.processor.gemm_flops / 1e9},
          {"link_bytes_per_s", speeds.between_nodes.bytes},
          {"node_link_bytes_per_s", speeds.within_node.bytes},
          {"ranks_per_node", speeds.ranks_per_node}};
}

}  // namespace

std::string plan_as_json(const PlanFindings& findings) {
  const RunPlan& plan = *findings.placed.plan;
  const Forecast& forecast = findings.placed.search.best.front().forecast;
  const Layout& layout = plan.layout();
  Json all = {{"parameters", plan.parameters().count()},
              {"device", findings.placed.device.to_string()},
              {"hardware", json_of(findings.speeds())},
              {"microbatch", plan.shape().microbatch},
              {"microbatches", plan.shape().microbatches},
              {"overlap", layout.pipeline.overlap},
              {"layers", layers_by_part(plan)},
              {"bubble", bubble_of(plan, findings.speeds())},
              {"warnings", findings.warnings}};
  all.update(json_of(forecast, findings));
  for (const Axis axis : kAxes) all["mesh"][std::string(name_of(axis))] = layout.mesh.size(axis);
  all["mesh"]["context"] = layout.context;
  for (const RatedPlan& rated : findings.placed.search.best) {
    Json& entry = all["layouts"].emplace_back(json_of(rated.forecast, findings));
    entry["flags"] = layout_flags(choice_of(*rated.plan), findings.config);
    entry["peak_bytes"] = rated.plan->fullest().peak();
  }
  for (const Parameter& parameter : plan.parameters().all()) {
    all["tensors"].push_back(json_of(parameter));
  }
  for (const RankMemory& memory : plan.ranks()) all["ranks"].push_back(json_of(memory));
  all["host_ranks"] = Json::array();
  for (const RankMemory& memory : plan.host_ranks()) all["host_ranks"].push_back(json_of(memory));
  for (Index stage = 0; stage < layout.pipeline.stages; ++stage) {
    const Traffic& sent = forecast.traffic[stage];
    all["stages"].push_back({{"live_passes", plan.live_passes(stage).in_flight},
                             {"compute_s", forecast.compute_seconds[stage]},
                             {"tokens_bytes", sent.tokens},
                             {"weights_bytes", sent.weights},
                             {"gradients_bytes", sent.gradients},
                             {"pipeline_bytes", sent.pipeline},
                             {"context_bytes", sent.context},
                             {"sent_bytes", sent.total()}});
  }
  return format_json(all);
}

}  // namespace turnout
