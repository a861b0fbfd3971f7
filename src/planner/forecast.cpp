#include "planner/forecast.h"

#include <algorithm>

#include "planner/costs.h"

namespace turnout {
namespace {

constexpr Index kGradientBytes = size_of(DType::f32);

// What one action takes, on the first rank of its stage.
struct ActionWork {
  Traffic sent{};
  ActionCost cost{};
  double waiting = 0;  // The part of `cost.compute` in which it waits for its own transfers.
};

// A node's messages to one group go in one exchange, and so wait for the link only once.
using GroupBytes = std::map<Axes, Index>;

class StageWork {
 public:
  StageWork(const RunPlan& plan, const CostModel& costs, Index stage)
      : plan_(plan),
        costs_(costs),
        options_(plan.shape().engine),
        mesh_(plan.layout().mesh),
        rank_(stage * plan.layout().stage_ranks()),
        tokens_(ceil_div(plan.shape().microbatch * options_.positions, plan.layout().context)),
        loads_(plan.balanced_loads(rank_)) {}

  const ActionWork& of(const Action& action) {
    const auto [known, is_new] = known_.try_emplace({action.phase, action.node});
    if (is_new) known->second = work_of(action);
    return known->second;
  }

  // What follows the last action: tied weights' gradients, the update, and the new weights.
  ActionWork closing() const {
    ActionWork work;
    GroupBytes updated;
    const Parameters& parameters = plan_.parameters();
    for (const Parameter& parameter : parameters.all()) {
      if (!parameter.is_trained() || !parameter.placement.is_on(rank_)) continue;
      add_updated(parameter, updated);
      work.cost.compute += costs_.update_seconds(
          static_cast<double>(parameter.placement.owned(rank_).count), parameter.is_on_host);
    }
    for (const Parameter& use : parameters.tied_uses()) {
      if (use.is_frozen || use.placement.stage() == use.tied_to->placement.stage()) continue;
      work.sent.gradients += kGradientBytes * use.placement.owned(rank_).count;
      if (use.value_source != nullptr) continue;
      work.sent.weights += owned_bytes(*use.tied_to);
      add_updated(use, updated);
    }
    add_weights(costs_.transfer(static_cast<double>(work.sent.total()), costs_.next_stage(mesh_)),
                work);
    send_weights(updated, work);
    return work;
  }

 private:
  Index owned_bytes(const Parameter& parameter) const {
    return parameter.placement.owned(rank_).count * size_of(parameter.dtype(options_.precision));
  }

  void add_updated(const Parameter& parameter, GroupBytes& groups) const {
    groups[parameter.placement.replicated_over()] +=
        owned_bytes(parameter) * (parameter.placement.replicas() - 1);
  }

  static void add_weights(const TransferCost& transfer, ActionWork& work) {
    work.cost.weights += transfer.far;
    work.cost.weights_in_node += transfer.near;
    work.cost.compute += transfer.processor;
  }

  void send_weights(const GroupBytes& groups, ActionWork& work) const {
    for (const auto& [axes, bytes] : groups) {
      work.sent.weights += bytes;
      add_weights(costs_.transfer(static_cast<double>(bytes), costs_.peers_along(mesh_, axes)),
                  work);
    }
  }

  void send_gradients(const GroupBytes& groups, ActionWork& work) const {
    for (const auto& [axes, bytes] : groups) {
      work.sent.gradients += bytes;
      add_weights(costs_.reduction(static_cast<double>(bytes), costs_.peers_along(mesh_, axes)),
                  work);
    }
  }

  RankShare share_of(NodeId node) const {
    const Index each = node.is_in_block() ? plan_.parameters().experts_per_rank(node.layer) : 0;
    return {.tokens = tokens_,
            .positions = options_.positions,
            .context = plan_.layout().context,
            .experts = each > 0 ? each : plan_.spec().moe.experts,
            .expert_ranks = each > 0 ? mesh_.size(Axis::expert) : 1,
            .remat = options_.remat,
            .experts_on_host = plan_.layout().experts_on_host};
  }

  ActionWork work_of(const Action& action) const {
    ActionWork work;
    work.cost.compute = costs_.compute_seconds(
        action, NodeProfile::of(action.node, plan_.parameters(), plan_.spec(), options_.precision),
        share_of(action.node));
    add_activations(action, work);
    add_parameters(action, work);
    return work;
  }

  void add_activations(const Action& action, ActionWork& work) const {
    const Model& model = plan_.model();
    const Index context = plan_.layout().context;
    work.sent.context = std::llround(static_cast<double>(tokens_) *
                                     model.context_bytes(action, context, options_.precision));
    const TransferCost within =
        costs_.transfer(static_cast<double>(work.sent.context), costs_.neighbours(context));
    work.waiting = within.link();
    work.cost.compute += within.link() + within.processor;
    if (!plan_.graph().starts_transfer(action)) return;

    Peers peers = costs_.next_stage(mesh_);
    if (action.node.type->position == NodeType::Position::stage_boundary) {
      work.sent.pipeline = size_of(DType::f32) * tokens_ * plan_.spec().hidden;
    } else {
      work.sent.tokens = model.sent_bytes(action, loads_[action.node.layer],
                                          mesh_.size(Axis::expert), options_.precision);
      peers = costs_.neighbours(mesh_.size(Axis::expert));
    }
    const TransferCost after =
        costs_.transfer(static_cast<double>(work.sent.pipeline + work.sent.tokens), peers);
    work.cost.activations = after.far;
    work.cost.activations_in_node = after.near;
    work.cost.compute += after.processor;
  }

  void add_parameters(const Action& action, ActionWork& work) const {
    GroupBytes weights, gradients;
    for (const WeightId id : plan_.parameters().at(action.node)) {
      const Weight& weight = plan_.parameters().weight(id);
      for (const Parameter* part : weight.parts) {
        if (part->quantized) continue;
        const Placement& placement = part->placement;
        if (action.phase == Phase::all_gather) {
          weights[placement.gathered_over()] += placement.stored(rank_).elements() *
                                                size_of(part->dtype(options_.precision)) *
                                                (placement.shard_count() - 1);
        }
        if (!part->is_trained()) continue;
        if (action.phase == weight.gradient_phase() && weight.is_gathered) {
          gradients[placement.gathered_over()] +=
              kGradientBytes *
              (placement.used(rank_).elements() - placement.stored(rank_).elements());
        } else if (action.phase == Phase::reduce_scatter && part->node == action.node) {
          gradients[placement.replicated_over()] +=
              kGradientBytes * (placement.stored(rank_).elements() - placement.owned(rank_).count);
        }
      }
    }
    send_weights(weights, work);
    send_gradients(gradients, work);
  }

  const RunPlan& plan_;
  const CostModel& costs_;
  const EngineOptions& options_;
  const Mesh& mesh_;
  Index rank_, tokens_;
  std::vector<TokenLoad> loads_;
  std::map<std::pair<Phase, NodeId>, ActionWork> known_;
};

}  // namespace

Traffic& Traffic::operator+=(const Traffic& more) {
  return *this = {tokens + more.tokens, weights + more.weights, gradients + more.gradients,
                  pipeline + more.pipeline, context + more.context};
}

Forecast forecast(const RunPlan& plan, const Speeds& speeds) {
  const CostModel costs(plan.model(), plan.spec(), plan.shape().engine.precision, speeds);
  Forecast result;
  std::vector<StageWork> stages;
  std::vector<ActionCost> closings;
  for (Index stage = 0; stage < plan.layout().pipeline.stages; ++stage) {
    const ActionWork closing = stages.emplace_back(plan, costs, stage).closing();
    result.traffic.push_back(closing.sent);
    result.compute_seconds.push_back(closing.cost.compute);
    closings.push_back(closing.cost);
  }
  result.simulation = simulate(plan.graph(), plan.schedules(), plan.shape().microbatches,
                               [&](Index stage, const Action& action) {
                                 const ActionWork& work = stages[stage].of(action);
                                 result.traffic[stage] += work.sent;
                                 result.compute_seconds[stage] += work.cost.compute - work.waiting;
                                 return work.cost;
                               });
  double closing_seconds = 0;
  for (std::size_t stage = 0; const ActionCost& closing : closings) {
    const double pass = (result.compute_seconds[stage++] - closing.compute) /
                        static_cast<double>(plan.shape().microbatches);
    const double sending = std::max(closing.weights, closing.weights_in_node);
    closing_seconds =
        std::max(closing_seconds, closing.compute + exposed_all_gather(sending, pass));
  }
  result.seconds = result.simulation.seconds + closing_seconds;
  return result;
}

double bubble_of(const RunPlan& plan, Speeds speeds) {
  if (plan.layout().pipeline.stages == 1) return 0;
  speeds.within_node = speeds.between_nodes = {.bytes = INFINITY};
  const Simulation unhindered = forecast(plan, speeds).simulation;
  return unhindered.idle_seconds() / unhindered.seconds;
}

}  // namespace turnout
