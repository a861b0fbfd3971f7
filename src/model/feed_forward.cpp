#include "model/feed_forward.h"

#include "kernels/elementwise.h"

namespace turnout {

FeedForward::FeedForward(Parameters& parameters, const std::string& block,
                         const ModelConfig& config, Index layer)
    : norm_(parameters, block + "post_attention_layernorm.weight", config),
      router_(config.is_sparse[layer]
                  ? std::optional(RoutingNode(parameters, block + "mlp.", config, layer))
                  : std::nullopt),
      experts_(router_ ? ExpertStack::routed(parameters, block + "mlp.experts.", config.experts,
                                             config.expert_width, config.hidden)
                       : ExpertStack::single(parameters, block + "mlp.", config.dense_width,
                                             config.hidden)) {
  if (const Index width = config.router.options.shared_width; router_ && width > 0) {
    shared_ = ExpertStack::single(parameters, block + "mlp.shared_experts.", width, config.hidden);
  }
}

void FeedForward::forward(Node node, const Pass& pass, State& state) const {
  if (node == Node::route) {
    state.input = norm_.forward(pass);
    if (router_) router_->forward(pass, state.input.out, state.routing);
  } else if (node == Node::dispatch) {
    state.experts = experts_.dispatch(pass, state.input.out, state.routing.routed);
    if (shared_) state.shared = shared_->dispatch(pass, state.input.out, state.routing.shared);
  } else if (node == Node::experts) {
    state.out = experts_.forward(pass, state.experts);
    if (shared_) state.shared_out = shared_->forward(pass, state.shared);
  } else {
    copy(pass.context, state.out, pass.stream, Write::accumulate);
    if (shared_) copy(pass.context, state.shared_out, pass.stream, Write::accumulate);
  }
}

// Dispatch has nothing to undo on one rank: the experts' kernel sums each token's rows.
void FeedForward::backward_input(Node node, const Pass& pass, State& state) const {
  const Tensor& d_input = state.experts.d_input;
  if (node == Node::combine) {
    state.d_out = branch_gradient(pass);
  } else if (node == Node::experts) {
    experts_.backward_input(pass, state.experts, state.d_out);
    if (shared_) shared_->backward_input(pass, state.shared, state.d_out);
  } else if (node == Node::route) {
    if (shared_) copy(pass.context, state.shared.d_input, d_input, Write::accumulate);
    if (router_) {
      router_->backward_input(pass, state.routing,
                              {state.experts.d_route_weights, state.shared.d_route_weights},
                              d_input);
    }
    norm_.backward(pass, state.input, d_input);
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
