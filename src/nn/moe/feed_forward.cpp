#include "nn/moe/feed_forward.h"

#include "nn/moe/nodes.h"
#include "ops/elementwise.h"
#include "ops/permute.h"

namespace turnout {
namespace {

// Each token picks its own row of `chosen` [tokens, top_k], or a further row that has no routes.
Tensor routes_of_read_tokens(const Pass& pass, const Tensor& chosen) {
  Context& context = pass.context;
  const Index tokens = chosen.size(0);
  const Tensor routes = pass.transient.allocate("router.read", DType::i64, chosen.shape());
  const Arena::Scope scope(context.workspace());
  const Tensor rows =
      context.workspace().allocate("router.rows", DType::i64, chosen.shape().with(0, tokens + 1));
  if (!context.is_dry_run()) context.backend().stream().copy(chosen, rows.slice(0, 0, tokens));
  fill(context, rows.slice(0, tokens, 1), -1);
  gather_rows(context, rows, pass.batch.read.indices, routes);
  return routes;
}

}  // namespace

FeedForward::FeedForward(const ModuleScope& block, const FeedForwardSpec& spec,
                         const NormSpec& norm, Index dense_width)
    : layer_(block.node.layer),
      expert_hidden_(block.hidden),
      top_k_(1),
      norm_(block.at(kRouteNode), spec.norm_name, block.hidden, norm),
      experts_(
          ExpertStack::single(block.at(kExpertsNode).within(spec.dense_name), spec, dense_width),
          layer_, 1) {
  if (spec.has_sandwich_norms) sandwich_.emplace(block.at(kOutputNode), norm, false, false);
}

FeedForward::FeedForward(const ModuleScope& block, const FeedForwardSpec& spec,
                         const NormSpec& norm, const MoeSpec& moe, Index mtp_depth)
    : layer_(block.node.layer),
      expert_hidden_(moe.latent_width > 0 ? moe.latent_width : block.hidden),
      top_k_(moe.top_k),
      drops_routes_(std::isfinite(moe.router.training.capacity_factor)),
      norm_(block.at(kRouteNode), spec.norm_name + (spec.has_sandwich_norms ? "_2" : ""),
            block.hidden, norm),
      router_(std::in_place, block.at(kRouteNode).within(spec.moe_name), moe, norm, mtp_depth),
      experts_(ExpertStack::routed(block.at(kExpertsNode).within(spec.moe_name).within("experts"),
                                   spec.activation, moe, expert_hidden_),
               layer_, moe.experts) {
  const ModuleScope module = block.within(spec.moe_name);
  if (moe.router.shared_width > 0) {
    const ModuleScope scope = moe.shared_expert_name.empty()
                                  ? block.within(spec.dense_name)
                                  : module.within(moe.shared_expert_name);
    shared_ = ExpertStack::single(scope.at(kExpertsNode), spec, moe.router.shared_width);
  }
  if (moe.latent_width > 0) {
    latent_ = {{module.at(kRouteNode), {{{"fc1_latent_proj", expert_hidden_}}, block.hidden}},
               {module.at(kOutputNode), {{{"fc2_latent_proj", block.hidden}}, expert_hidden_}}};
  }
  if (!spec.has_sandwich_norms) return;
  if (shared_) shared_norm_.emplace(block.at(kRouteNode), spec.norm_name, block.hidden, norm);
  sandwich_.emplace(block.at(kOutputNode), norm, true, shared_.has_value());
}

std::vector<NodeId> FeedForward::nodes() const {
  std::vector<NodeId> all{{&kRouteNode, layer_},
                          {&kDispatchNode, layer_},
                          {&kExpertsNode, layer_},
                          {&kCombineNode, layer_}};
  if (has_output_node()) all.push_back({&kOutputNode, layer_});
  return all;
}

void FeedForward::run(const Action& action, const Pass& pass, SavedState& saved) const {
  auto& state = saved.as<State>();
  if (action.runs_forward()) return forward(action.node, pass, state);
  if (action.phase == Phase::backward_input) return backward_input(action.node, pass, state);
  backward_weights(action.node, pass, state);
}

void FeedForward::forward(NodeId node, const Pass& pass, State& state) const {
  if (node.is(kRouteNode)) return route(pass, state);
  if (node.is(kDispatchNode)) {
    experts_.dispatch(pass, state.routed_input, state.routing.routed, state.experts);
    if (!shared_) return;
    const Tensor& input = (shared_norm_ ? state.shared_input : state.input).out;
    state.shared = shared_->permute(
        pass, DispatchedTokens::local(input, state.routing.shared, pass.batch.token_indices));
  } else if (node.is(kExpertsNode)) {
    // In every phase the shared expert goes first, so that a GPU has it to do while the host
    // computes the others.
    if (shared_) state.shared_out = shared_->forward(pass, state.shared);
    experts_.forward(pass, state.experts);
    if (router_) publish(pass, state);
  } else if (node.is(kCombineNode)) {
    combine(pass, state);
  } else if (latent_) {
    latent_->up.forward(pass.always_saving(), state.latent_up, state.out.routed, pass.residual,
                        Write::accumulate);
  } else if (sandwich_) {
    sandwich_->forward(pass, state.out);
  }
}

void FeedForward::route(const Pass& pass, State& state) const {
  // A recomputed router overwrites its report with the same values, so nothing counts twice.
  if (router_ && !state.routing.packed_report)
    state.routing.packed_report = router_->allocate_report(pass.persistent);
  state.input = norm_.forward(pass, pass.residual);
  if (shared_norm_) state.shared_input = shared_norm_->forward(pass, pass.residual);
  if (router_) router_->forward(pass, state.input.out, state.routing);
  if (skips_unread(pass))
    state.routing.routed.chosen = routes_of_read_tokens(pass, state.routing.routed.chosen);
  state.routed_input =
      latent_ ? latent_->down.forward(pass, state.latent_down, state.input.out) : state.input.out;
  experts_.exchange_counts(pass, state.routing.routed, state.experts);
}

// Copies are planned from the router's counts, and recomputed rows are reckoned from its drops.
// Both cover all tokens, so a step that has either skips none.
bool FeedForward::skips_unread(const Pass& pass) const {
  if (!is_last_ || pass.purpose != Purpose::train) return is_last_;
  return !drops_routes_ && (pass.context.is_dry_run() || experts_.copies_in(pass) == nullptr);
}

// A dispatcher counts only the routes that it sent, and the router's report counts them all.
void FeedForward::publish(const Pass& pass, const State& state) const {
  const std::optional<Index> dispatched = state.experts.dispatched_routes();
  const Index unread =
      skips_unread(pass) && !dispatched ? pass.batch.size() - pass.batch.read.count : 0;
  pass.outputs.moe[layer_] = {state.routing.packed_report, dispatched,
                              state.experts.stack.saved_routes() + unread * top_k_};
}

// Activation checkpointing keeps what the output node reads, so the experts need not run again.
void FeedForward::combine(const Pass& pass, State& state) const {
  const auto kept = [&] {
    return pass.rows(pass.always_saving().saved, "experts.sum", expert_hidden_);
  };
  if (has_output_node()) {
    state.out.routed = kept();
    RoutedExperts::combine(pass, state.experts, state.out.routed, Write::overwrite);
  } else {
    RoutedExperts::combine(pass, state.experts, pass.residual, Write::accumulate);
  }
  if (!shared_) return;
  if (!sandwich_) return copy(pass.context, state.shared_out, pass.residual, Write::accumulate);
  state.out.shared = kept();
  copy(pass.context, state.shared_out, state.out.shared);
}

void FeedForward::backward_input(NodeId node, const Pass& pass, State& state) const {
  if (node.is(kOutputNode) && sandwich_) {
    state.d_out = sandwich_->backward(pass, state.out);
  } else if (node.is(kOutputNode) && latent_) {
    state.d_out = {pass.rows(pass.transient, "latent.d_out", expert_hidden_),
                   branch_gradient(pass)};
    latent_->up.backward_input(pass, state.latent_up, state.d_out.shared, state.d_out.routed);
  } else if (node.is(kCombineNode)) {
    if (!has_output_node()) state.d_out.routed = state.d_out.shared = branch_gradient(pass);
    RoutedExperts::send_gradient(pass, state.d_out.routed, state.experts);
  } else if (node.is(kExpertsNode)) {
    if (shared_) shared_->backward_input(pass, state.shared, state.d_out.shared);
    experts_.backward_input(pass, state.experts);
  } else if (node.is(kDispatchNode)) {
    RoutedExperts::return_gradients(pass, state.experts);
  } else {
    route_backward(pass, state);
  }
}

void FeedForward::route_backward(const Pass& pass, State& state) const {
  auto [d_input, d_weights] = RoutedExperts::collect_gradients(pass, state.experts);
  if (latent_) {
    const Tensor d_latent = pass.rows(pass.transient, "latent.d_input", expert_hidden_);
    copy(pass.context, d_input, d_latent);
    d_input = pass.transient.allocate("experts.d_input", DType::f32, pass.residual.shape());
    latent_->down.backward_input(pass, state.latent_down, d_latent, d_input);
  }
  if (shared_norm_) {
    shared_norm_->backward(pass, state.shared_input, state.shared.d_input, pass.residual);
  } else if (shared_) {
    copy(pass.context, state.shared.d_input, d_input, Write::accumulate);
  }
  if (router_)
    router_->backward_input(pass, state.routing, {d_weights, state.shared.d_route_weights},
                            d_input);
  norm_.backward(pass, state.input, d_input, pass.residual);
}

void FeedForward::backward_weights(NodeId node, const Pass& pass, const State& state) const {
  if (node.is(kExpertsNode)) {
    if (shared_) shared_->backward_weights(pass, state.shared);
    experts_.backward_weights(pass, state.experts);
  } else if (node.is(kOutputNode)) {
    if (latent_) latent_->up.backward_weights(pass, state.latent_up);
  } else {
    if (router_) router_->backward_weights(pass, state.routing);
    if (latent_) latent_->down.backward_weights(pass, state.latent_down);
  }
}

// A gated expert has three matrices of one size, and recomputing pre-activations takes two of them.
double FeedForward::flops(const Action& action, const FlopInputs& inputs) const {
  const double latent = latent_ ? latent_->up.flops() : 0;
  if (action.node.is(kRouteNode)) return latent + (router_ ? router_->flops() : 0);
  if (action.node.is(kOutputNode)) return latent;
  if (!action.node.is(kExpertsNode)) return 0;
  const ExpertStack& stack = experts_.stack();
  const auto sides = static_cast<double>(stack.sides());
  const double gemms =
      static_cast<double>(top_k_) * stack.flops() + (shared_ ? shared_->flops() : 0);
  const double recomputed = action.phase == Phase::backward_input ? 1 - inputs.saved_share : 0;
  return gemms * (1 + recomputed * sides / (sides + 1));
}

// The all-gather of the router's logits.
double FeedForward::context_bytes(const Action& action, Index ranks, DType /*precision*/) const {
  if (!router_ || !action.node.is(kRouteNode) || !action.runs_forward()) return 0;
  return static_cast<double>(router_->experts() * size_of(DType::f32) * (ranks - 1));
}

Index FeedForward::sent_bytes(const Action& action, const TokenLoad& load, Index ranks,
                              DType precision) const {
  const Index local = load.tokens / ranks;  // Tokens whose experts are on their own rank.
  const Index outbound = load.sent - local, returning = load.tokens - local;
  const Index row = expert_hidden_ * size_of(precision);
  const Index ids = top_k_ * size_of(DType::i64), weights = top_k_ * size_of(DType::f32);
  if (action.node.is(kRouteNode)) return 2 * size_of(DType::i64) * (ranks - 1);
  if (action.node.is(kExpertsNode)) return returning * row;
  if (action.node.is(kCombineNode)) return outbound * row;
  const Index token_index = experts_.stack().has_dropout() ? size_of(DType::i64) : 0;
  return action.runs_forward() ? outbound * (row + ids + weights + token_index)
                               : returning * (row + weights);
}

}  // namespace turnout
