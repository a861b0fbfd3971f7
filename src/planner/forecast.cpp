#include "planner/forecast.h"

#include <algorithm>

#include "model/work.h"

namespace turnout {
namespace {

// What one action takes, on the first rank of its stage.
struct ActionWork {
  double operations = 0;
  Traffic sent{};
};

class StageWork {
 public:
  StageWork(const RunPlan& plan, Index stage)
      : plan_(plan),
        options_(plan.shape().engine),
        rank_(stage * plan.layout().batch_shares()),
        tokens_(plan.shape().microbatch * options_.positions),
        loads_(plan.balanced_loads(rank_)) {}

  const ActionWork& of(const Action& action) {
    const auto [known, is_new] = known_.try_emplace({action.phase, action.site});
    if (is_new) known->second = {operations(action), sent_by(action)};
    return known->second;
  }

  // After the last action: tied gradients one way, and updated weights every way.
  Traffic closing() const {
    Traffic sent;
    const Parameters& parameters = plan_.parameters();
    for (const Parameter& parameter : parameters.all()) {
      if (parameter.is_frozen) continue;
      sent.weights += owned_bytes(parameter) * (parameter.placement.replicas() - 1);
    }
    for (const Parameter& use : parameters.tied_uses()) {
      if (use.is_frozen || use.placement.stage() == use.original->placement.stage()) continue;
      sent.gradients += 4 * use.placement.owned(rank_).count;
      if (use.value_source != nullptr) continue;
      sent.weights +=
          owned_bytes(*use.original) + owned_bytes(use) * (use.placement.replicas() - 1);
    }
    return sent;
  }

 private:
  Index owned_bytes(const Parameter& parameter) const {
    return parameter.placement.owned(rank_).count * size_of(parameter.dtype(options_.precision));
  }

  double operations(const Action& action) const {
    const double saved = options_.remat.layers ? 0 : std::min(options_.remat.save_factor, 1.0);
    return static_cast<double>(tokens_) *
           operations_of(action, plan_.config(), options_.positions, saved);
  }

  Traffic sent_by(const Action& action) const {
    Traffic sent;
    if (plan_.graph().starts_transfer(action)) {
      const bool crosses = action.site.node == Node::enter || action.site.node == Node::leave;
      crosses ? sent.pipeline = 4 * tokens_ * plan_.config().hidden
              : sent.tokens = token_bytes(action);
    }
    for (const WeightId id : plan_.parameters().at(action.site)) {
      const Weight& weight = plan_.parameters().weight(id);
      for (const Parameter* part : weight.parts) {
        const Placement& placement = part->placement;
        const Index stored = placement.stored(rank_).elements();
        if (action.phase == Phase::gather) {
          sent.weights +=
              stored * size_of(part->dtype(options_.precision)) * (placement.shard_count() - 1);
        }
        if (!part->is_trained()) continue;
        if (action.phase == weight.gradient_phase()) {
          sent.gradients += 4 * (placement.used(rank_).elements() - stored);
        } else if (action.phase == Phase::reduce && part->site == action.site) {
          sent.gradients += 4 * (stored - placement.owned(rank_).count);
        }
      }
    }
    return sent;
  }

  Index token_bytes(const Action& action) const {
    const Index ranks = plan_.layout().mesh.size(Axis::expert);
    const TokenLoad& load = loads_[action.site.layer];
    const Index stays = load.tokens / ranks;
    const Index out = load.sent - stays;
    const Index back = load.tokens - stays;
    const Index row = plan_.config().hidden * size_of(options_.precision);
    const Index top_k = plan_.config().top_k;
    switch (action.site.node) {
      case Node::route:
        return 16 * (ranks - 1);
      case Node::experts:
        return back * row;
      case Node::combine:
        return out * row;
      default:  // Rows with their experts and weights; on the way back, with the weights' gradient.
        return action.phase == Phase::backward_input ? back * (row + 4 * top_k)
                                                     : out * (row + 12 * top_k);
    }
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
                 const auto& [operations, sent] = stages[stage].of(action);
                 return {operations / speeds.gflops / 1e9, on_link(sent.tokens + sent.pipeline),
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
