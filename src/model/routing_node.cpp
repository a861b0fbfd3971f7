#include "model/routing_node.h"

#include "kernels/gemm.h"

namespace turnout {

// The bias has DeepSeek-V3's name, and the coefficient DeepSpeed's.
RoutingNode::RoutingNode(Parameters& parameters, const std::string& mlp, const ModelConfig& config,
                         Index layer)
    : layer_(layer),
      depth_(config.depth_of({Node::route, layer})),
      router_(config.router.options),
      weight_(parameters.declare({Node::route, layer}, mlp + "gate.weight",
                                 {config.experts, config.hidden}, ParameterKind::router)) {
  if (config.router.options.has_bias) {
    bias_ = parameters.declare({Node::route, layer}, mlp + "gate.e_score_correction_bias",
                               {config.experts}, ParameterKind::balancing_bias);
  }
  if (config.router.options.residual) {
    coefficient_ = {parameters.declare({Node::route, layer}, mlp + "coefficient.weight",
                                       {2, config.hidden}, ParameterKind::router),
                    parameters.declare({Node::route, layer}, mlp + "coefficient.bias", {2},
                                       ParameterKind::bias)};
  }
}

void RoutingNode::forward(const Pass& pass, const Tensor& input, State& state) const {
  GateInputs gate{.logits = {},
                  .sequence_length = pass.routing.sequence_length,
                  .mask = depth_ > 0 ? pass.batch.ahead[depth_ - 1].mask : Tensor(),
                  .bias = bias_ ? pass.parameters.value(*bias_) : Tensor(),
                  .previous_counts = pass.routing.previous_counts[layer_],
                  .draws = pass.routing.draws};
  gate.draws.layer = layer_;
  state.input = input;
  state.router = router_.forward(pass.context, pass.saved, pass.purpose,
                                 pass.parameters.value(weight_), input, gate, state.report);
  state.routed = {state.router.routing.chosen, state.router.routing.weights};
  if (!coefficient_) return;

  const Index tokens = input.size(0);
  state.mix = {pass.saved.allocate("residual.logits", DType::f32, {tokens, 2}),
               pass.parameters.value(coefficient_->bias), state.routed.weights};
  matmul(pass.context, input, pass.parameters.value(coefficient_->weight).transposed(),
         state.mix.logits);
  state.routed.weights =
      pass.saved.allocate("residual.routed", DType::f32, state.routed.weights.shape());
  state.shared.weights = pass.saved.allocate("residual.shared", DType::f32, {tokens, 1});
  mix_residual_forward(pass.context, state.mix, {state.routed.weights, state.shared.weights});
}

void RoutingNode::backward_input(const Pass& pass, State& state, const MixedWeights& d_weights,
                                 const Tensor& d_input) const {
  if (coefficient_) {
    state.d_mix_logits =
        pass.transient.allocate("residual.d_logits", DType::f32, state.mix.logits.shape());
    state.mix.bias = pass.parameters.value(coefficient_->bias);
    const auto [d_bias, write] = pass.parameters.gradient(coefficient_->bias);
    mix_residual_backward(pass.context, state.mix, d_weights,
                          {state.d_mix_logits, d_bias, d_weights.routed}, write);
    matmul(pass.context, state.d_mix_logits, pass.parameters.value(coefficient_->weight), d_input,
           Write::accumulate);
  }
  state.d_logits = router_.backward_input(
      pass.context, pass.transient, pass.parameters.value(weight_), state.router,
      {d_weights.routed, pass.loss_weights.balance, pass.loss_weights.z}, d_input);
}

void RoutingNode::backward_weights(const Pass& pass, const State& state) const {
  linear_weight_gradient(pass, weight_, state.d_logits, state.router.input);
  if (coefficient_) {
    linear_weight_gradient(pass, coefficient_->weight, state.d_mix_logits, state.input);
  }
}

void RoutingNode::update_bias(Context& context, const Parameters& parameters, const Tensor& counts,
                              float rate) const {
  if (!bias_) return;
  const Parameter& bias = *parameters.weight(*bias_).parts.front();
  update_router_bias(context, counts, rate, bias.value,
                     bias.placement.stored(parameters.rank()).range(0).first);
}

}  // namespace turnout
