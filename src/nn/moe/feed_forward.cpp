#include "nn/moe/feed_forward.h"
#include "nn/moe/nodes.h"
#include "ops/elementwise.h"

namespace turnout {
namespace {

RmsNorm feed_forward_norm(const ModuleScope& block, float epsilon) {
  return {block.at(kRouteNode), "post_attention_layernorm", block.hidden, epsilon};
}

}  // namespace

FeedForward::FeedForward(const ModuleScope& block, const std::string& name, Index dense_width,
                         float epsilon)
    : layer_(block.node.layer),
      hidden_(block.hidden),
      top_k_(1),
      active_width_(dense_width),
      norm_(feed_forward_norm(block, epsilon)),
      experts_(ExpertStack::single(block.at(kExpertsNode).within(name), dense_width), layer_, 1) {}

FeedForward::FeedForward(const ModuleScope& block, const std::string& name, const MoeSpec& spec,
                         Index mtp_depth, float epsilon)
    : layer_(block.node.layer),
      hidden_(block.hidden),
      top_k_(spec.top_k),
      active_width_(spec.top_k * spec.expert_width + spec.router.shared_width),
      norm_(feed_forward_norm(block, epsilon)),
      router_(std::in_place, block.at(kRouteNode).within(name), spec, mtp_depth),
      experts_(ExpertStack::routed(block.at(kExpertsNode).within(name).within("experts"),
                                   spec.experts, spec.expert_width),
               layer_, spec.experts) {
  if (spec.router.shared_width == 0) return;
  shared_ = ExpertStack::single(block.at(kExpertsNode).within(name).within(spec.shared_expert_name),
                                spec.router.shared_width);
}

std::vector<NodeId> FeedForward::nodes() const {
  return {{&kRouteNode, layer_},
          {&kDispatchNode, layer_},
          {&kExpertsNode, layer_},
          {&kCombineNode, layer_}};
}

void FeedForward::run(const Action& action, const Pass& pass, SavedState& saved) const {
  auto& state = saved.as<State>();
  if (action.runs_forward()) return forward(action.node, pass, state);
  if (action.phase == Phase::backward_input) return backward_input(action.node, pass, state);
  backward_weights(action.node, pass, state);
}

void FeedForward::forward(NodeId node, const Pass& pass, State& state) const {
  const Tensor& input = state.input.out;
  if (node.is(kRouteNode)) {
    // A recomputed router overwrites its report with the same values, so nothing counts twice.
    if (router_ && !state.routing.packed_report)
      state.routing.packed_report = router_->allocate_report(pass.persistent);
    state.input = norm_.forward(pass, pass.residual);
    if (router_) router_->forward(pass, input, state.routing);
    experts_.exchange_counts(pass, state.routing.routed, state.experts);
  } else if (node.is(kDispatchNode)) {
    experts_.dispatch(pass, input, state.routing.routed, state.experts);
    if (shared_)
      state.shared = shared_->permute(pass, DispatchedTokens::local(input, state.routing.shared));
  } else if (node.is(kExpertsNode)) {
    experts_.forward(pass, state.experts);
    if (shared_) state.shared_out = shared_->forward(pass, state.shared);
    if (router_) {
      pass.outputs.moe[layer_] = {state.routing.packed_report, state.experts.dispatched_routes(),
                                  state.experts.stack.saved_routes()};
    }
  } else {
    RoutedExperts::combine(pass, state.experts);
    if (shared_) copy(pass.context, state.shared_out, pass.residual, Write::accumulate);
  }
}

void FeedForward::backward_input(NodeId node, const Pass& pass, State& state) const {
  if (node.is(kCombineNode)) {
    state.d_out = branch_gradient(pass);
    RoutedExperts::send_gradient(pass, state.d_out, state.experts);
  } else if (node.is(kExpertsNode)) {
    experts_.backward_input(pass, state.experts);
    if (shared_) shared_->backward_input(pass, state.shared, state.d_out);
  } else if (node.is(kDispatchNode)) {
    RoutedExperts::return_gradients(pass, state.experts);
  } else {
    const auto [d_input, d_weights] = RoutedExperts::collect_gradients(pass, state.experts);
    if (shared_) copy(pass.context, state.shared.d_input, d_input, Write::accumulate);
    if (router_) {
      router_->backward_input(pass, state.routing, {d_weights, state.shared.d_route_weights},
                              d_input);
    }
    norm_.backward(pass, state.input, d_input, pass.residual);
  }
}

void FeedForward::backward_weights(NodeId node, const Pass& pass, const State& state) const {
  if (node.is(kExpertsNode)) {
    experts_.backward_weights(pass, state.experts);
    if (shared_) shared_->backward_weights(pass, state.shared);
  } else if (router_) {
    router_->backward_weights(pass, state.routing);
  }
}

// An expert has three [width, hidden] matrices, and recomputing pre-activations takes two of them.
double FeedForward::flops(const Action& action, const FlopInputs& inputs) const {
  if (action.node.is(kRouteNode)) return router_ ? router_->flops() : 0;
  if (!action.node.is(kExpertsNode)) return 0;
  const double gemms = 2 * static_cast<double>(3 * hidden_ * active_width_);
  const double recomputed = action.phase == Phase::backward_input ? 1 - inputs.saved_share : 0;
  return gemms * (1 + recomputed * 2 / 3);
}

Index FeedForward::sent_bytes(const Action& action, const TokenLoad& load, Index ranks,
                              DType precision) const {
  const Index local = load.tokens / ranks;  // Tokens whose experts are on their own rank.
  const Index outbound = load.sent - local, returning = load.tokens - local;
  const Index row = hidden_ * size_of(precision);
  const Index ids = top_k_ * size_of(DType::i64), weights = top_k_ * size_of(DType::f32);
  if (action.node.is(kRouteNode)) return 2 * size_of(DType::i64) * (ranks - 1);
  if (action.node.is(kExpertsNode)) return returning * row;
  if (action.node.is(kCombineNode)) return outbound * row;
  return action.runs_forward() ? outbound * (row + ids + weights) : returning * (row + weights);
}

}  // namespace turnout
