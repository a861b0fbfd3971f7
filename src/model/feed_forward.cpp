#include "model/feed_forward.h"

#include "kernels/elementwise.h"
#include "moe/dispatch.h"

namespace turnout {

FeedForward::FeedForward(Parameters& parameters, const std::string& block,
                         const ModelConfig& config, bool is_sparse)
    : experts_(is_sparse ? config.experts : 1),
      width_(is_sparse ? config.expert_width : config.dense_width),
      hidden_(config.hidden),
      norm_(parameters, block + "post_attention_layernorm.weight", config) {
  const std::string mlp = block + "mlp.";
  if (is_sparse) {
    router_.emplace(RouterOptions{config.top_k, config.normalize_top_k});
    router_weight_ =
        parameters.declare(mlp + "gate.weight", {experts_, hidden_}, ParameterKind::router);
    gate_up_ = parameters.declare(mlp + "experts.gate_up_proj", {experts_, 2 * width_, hidden_});
    down_ = parameters.declare(mlp + "experts.down_proj", {experts_, hidden_, width_});
  } else {
    gate_up_ = parameters.declare_stacked(
        {{mlp + "gate_proj.weight", width_}, {mlp + "up_proj.weight", width_}}, hidden_);
    down_ = parameters.declare(mlp + "down_proj.weight", {hidden_, width_});
  }
}

ExpertWeights FeedForward::as_experts(const Tensor& gate_up, const Tensor& down) const {
  return {{gate_up ? gate_up.reshaped({experts_, 2 * width_, hidden_}) : Tensor()},
          {down ? down.reshaped({experts_, hidden_, width_}) : Tensor()}};
}

ExpertWeights FeedForward::expert_weights(const Pass& pass) const {
  return as_experts(pass.parameters.value(gate_up_), pass.parameters.value(down_));
}

void FeedForward::forward(Node node, const Pass& pass, State& state) const {
  if (node == Node::route) {
    state.input = norm_.forward(pass);
    if (!router_) return;
    state.routing =
        router_->forward(pass.context, pass.saved, pass.parameters.value(router_weight_),
                         state.input.out, state.router_losses);
  } else if (node == Node::dispatch) {
    state.batch = dispatch(pass.context, pass.saved, state.input.out, state.routing.chosen,
                           state.routing.weights, experts_, width_);
  } else if (node == Node::experts) {
    state.out = pass.rows(pass.transient, "experts.out", hidden_);
    experts_forward(pass.context, expert_weights(pass), state.batch, state.out);
  } else {
    copy(pass.context, state.out, pass.stream, Write::accumulate);
  }
}

// Dispatch has nothing to undo on one rank: the experts' kernel sums each token's rows.
void FeedForward::backward_input(Node node, const Pass& pass, State& state) const {
  if (node == Node::combine) {
    state.deltas = ExpertDeltas::allocate(pass.transient, state.batch, branch_gradient(pass), {});
  } else if (node == Node::experts) {
    state.d_input = pass.transient.allocate("experts.d_input", DType::f32, pass.stream.shape());
    if (router_) {
      state.d_route_weights =
          pass.transient.allocate("router.d_weights", DType::f32, state.routing.weights.shape());
    }
    experts_backward_input(pass.context, expert_weights(pass), state.batch, state.deltas,
                           state.d_input, state.d_route_weights);
  } else if (node == Node::route) {
    if (router_) {
      state.d_logits = router_->backward_input(
          pass.context, pass.transient, pass.parameters.value(router_weight_), state.routing,
          {state.d_route_weights, pass.loss_weights.balance, pass.loss_weights.z}, state.d_input);
    }
    norm_.backward(pass, state.input, state.d_input);
  }
}

void FeedForward::backward_weights(Node node, const Pass& pass, const State& state) const {
  if (node == Node::experts) {
    const GradientTarget gate_up = pass.parameters.gradient(gate_up_);
    const GradientTarget down = pass.parameters.gradient(down_);
    experts_backward_weights(pass.context, state.batch, state.deltas,
                             as_experts(gate_up.tensor, down.tensor), gate_up.write);
  } else if (node == Node::route && router_) {
    linear_weight_gradient(pass, router_weight_, state.d_logits, state.input.out);
  }
}

}  // namespace turnout
