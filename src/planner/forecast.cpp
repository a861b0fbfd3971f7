#include "planner/forecast.h"

#include <algorithm>

namespace turnout {
namespace {

constexpr Index kGradientBytes = size_of(DType::f32);

// What one action takes, on the first rank of its stage.
struct ActionWork {
  double flops = 0;
  Traffic sent{};
};

class StageWork {
 public:
  StageWork(const RunPlan& plan, Index stage)
      : plan_(plan),
        options_(plan.shape().engine),
        rank_(stage * plan.layout().stage_ranks()),
        tokens_(plan.shape().microbatch * options_.positions),
        loads_(plan.balanced_loads(rank_)) {}

  const ActionWork& of(const Action& action) {
    const auto [known, is_new] = known_.try_emplace({action.phase, action.node});
    if (is_new) known->second = {flops_of(action), sent_by(action)};
    return known->second;
  }

  // What is sent after the last action: tied weights' gradients, and the updated weights.
  Traffic closing() const {
    Traffic sent;
    const Parameters& parameters = plan_.parameters();
    for (const Parameter& parameter : parameters.all()) {
      if (parameter.is_frozen) continue;
      sent.weights += owned_bytes(parameter) * (parameter.placement.replicas() - 1);
    }
    for (const Parameter& use : parameters.tied_uses()) {
      if (use.is_frozen || use.placement.stage() == use.tied_to->placement.stage()) continue;
      sent.gradients += kGradientBytes * use.placement.owned(rank_).count;
      if (use.value_source != nullptr) continue;
      sent.weights += owned_bytes(*use.tied_to) + owned_bytes(use) * (use.placement.replicas() - 1);
    }
    return sent;
  }

 private:
  Index owned_bytes(const Parameter& parameter) const {
    return parameter.placement.owned(rank_).count * size_of(parameter.dtype(options_.precision));
  }

  double flops_of(const Action& action) const {
    const double saved = options_.remat.layers ? 0 : std::min(options_.remat.save_factor, 1.0);
    return static_cast<double>(tokens_) * plan_.model().flops(action, options_.positions, saved);
  }

  Traffic sent_by(const Action& action) const {
    Traffic sent;
    if (plan_.graph().starts_transfer(action)) {
      if (action.node.type->position == NodeType::Position::stage_boundary) {
        sent.pipeline = size_of(DType::f32) * tokens_ * plan_.spec().hidden;
      } else {
        sent.tokens =
            plan_.model().sent_bytes(action, loads_[action.node.layer],
                                     plan_.layout().mesh.size(Axis::expert), options_.precision);
      }
    }
    for (const WeightId id : plan_.parameters().at(action.node)) {
      const Weight& weight = plan_.parameters().weight(id);
      for (const Parameter* part : weight.parts) {
        if (part->quantized) continue;
        const Placement& placement = part->placement;
        const Index stored = placement.stored(rank_).elements();
        if (action.phase == Phase::all_gather) {
          sent.weights +=
              stored * size_of(part->dtype(options_.precision)) * (placement.shard_count() - 1);
        }
        if (!part->is_trained()) continue;
        if (action.phase == weight.gradient_phase()) {
          sent.gradients += kGradientBytes * (placement.used(rank_).elements() - stored);
        } else if (action.phase == Phase::reduce_scatter && part->node == action.node) {
          sent.gradients += kGradientBytes * (stored - placement.owned(rank_).count);
        }
      }
    }
    return sent;
  }

  const RunPlan& plan_;
  const EngineOptions& options_;
  Index rank_, tokens_;
  std::vector<TokenLoad> loads_;
  std::map<std::pair<Phase, NodeId>, ActionWork> known_;
};

}  // namespace

Forecast forecast(const RunPlan& plan, const Speeds& speeds) {
  Forecast result;
  std::vector<StageWork> stages;
  double closing_seconds = 0;
  const auto on_link = [&](Index bytes) { return static_cast<double>(bytes) / speeds.link_bytes; };
  for (Index stage = 0; stage < plan.layout().pipeline.stages; ++stage) {
    Traffic& sum = result.traffic.emplace_back(stages.emplace_back(plan, stage).closing());
    closing_seconds = std::max(closing_seconds, on_link(sum.total()));
    for (const Action& action : plan.schedules()[stage]) {
      const Traffic& sent = stages.back().of(action).sent;
      sum = {sum.tokens + sent.tokens, sum.weights + sent.weights, sum.gradients + sent.gradients,
             sum.pipeline + sent.pipeline};
    }
  }
  result.simulation =
      simulate(plan.graph(), plan.schedules(), plan.shape().microbatches,
               [&](Index stage, const Action& action) -> ActionCost {
                 const auto& [flops, sent] = stages[stage].of(action);
                 return {flops / speeds.gflops / 1e9, on_link(sent.tokens + sent.pipeline),
                         on_link(sent.weights + sent.gradients)};
               });
  result.seconds = result.simulation.seconds + closing_seconds;
  return result;
}

double bubble_of(const RunPlan& plan) {
  if (plan.layout().pipeline.stages == 1) return 0;
  const Simulation unhindered = forecast(plan, {.link_bytes = INFINITY}).simulation;
  return unhindered.idle_seconds() / unhindered.seconds;
}

}  // namespace turnout
