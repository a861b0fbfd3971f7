#include "nn/moe/feed_forward.h"

#include "ops/elementwise.h"

namespace turnout {

FeedForward::FeedForward(Parameters& parameters, const std::string& block,
                         const ModelConfig& config, Index layer)
    : name_(block + std::string(config.family->mlp)),
      norm_(parameters, {Node::route, layer}, block + "post_attention_layernorm.weight", config),
      router_(config.has_router(layer)
                  ? std::optional(RouterLayer(parameters, name_, config, layer))
                  : std::nullopt),
      experts_(router_ ? ExpertStack::routed(parameters, layer, name_ + "experts.", config)
                       : ExpertStack::single(parameters, layer, name_, config.dense_width, config),
               layer, config.experts) {
  if (const Index width = config.router.options.shared_width; router_ && width > 0) {
    shared_ = ExpertStack::single(parameters, layer, name_ + std::string(config.family->shared),
                                  width, config);
  }
}

void FeedForward::forward(Node node, const Pass& pass, State& state) const {
  const Tensor& input = state.input.out;
  if (node == Node::route) {
    state.input = norm_.forward(pass, pass.residual);
    if (router_) router_->forward(pass, input, state.routing);
    experts_.announce(pass, state.routing.routed, state.experts);
  } else if (node == Node::dispatch) {
    experts_.dispatch(pass, input, state.routing.routed, state.experts);
    if (shared_)
      state.shared = shared_->sort(pass, DispatchedTokens::local(input, state.routing.shared));
  } else if (node == Node::experts) {
    experts_.forward(pass, state.experts);
    if (shared_) state.shared_out = shared_->forward(pass, state.shared);
  } else {
    RoutedExperts::combine(pass, state.experts);
    if (shared_) copy(pass.context, state.shared_out, pass.residual, Write::accumulate);
  }
}

void FeedForward::backward_input(Node node, const Pass& pass, State& state) const {
  if (node == Node::combine) {
    state.d_out = branch_gradient(pass);
    RoutedExperts::send_gradient(pass, state.d_out, state.experts);
  } else if (node == Node::experts) {
    experts_.backward_input(pass, state.experts);
    if (shared_) shared_->backward_input(pass, state.shared, state.d_out);
  } else if (node == Node::dispatch) {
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

void FeedForward::backward_weights(Node node, const Pass& pass, const State& state) const {
  if (node == Node::experts) {
    experts_.backward_weights(pass, state.experts);
    if (shared_) shared_->backward_weights(pass, state.shared);
  } else if (node == Node::route && router_) {
    router_->backward_weights(pass, state.routing);
  }
}

}  // namespace turnout
