#include "nn/moe/router_layer.h"

namespace turnout {

RoutingReport unpack_report(const Tensor& packed) {
  static_assert(kRouterLosses * sizeof(float) == sizeof(Index));
  const Index experts = packed.size(0) - 2;
  return {{packed.slice(0, experts + 1, 1).data(), DType::f32, {kRouterLosses}, packed.device()},
          packed.slice(0, 0, experts),
          packed.slice(0, experts, 1)};
}

void update_balancing_biases(Context& context, const Parameters& parameters, const Tensor& counts,
                             float rate) {
  for (const Parameter& bias : parameters.all()) {
    if (bias.role != Role::balancing_bias || bias.is_frozen) continue;
    update_router_bias(context, counts[bias.node.layer], rate, bias.value,
                       bias.placement.stored(parameters.rank()).range(0).first);
  }
}

// The balancing bias has DeepSeek-V3's name, and a residual MoE's coefficient has DeepSpeed's.
RouterLayer::RouterLayer(const ModuleScope& scope, const MoeSpec& spec, Index mtp_depth)
    : layer_(scope.node.layer),
      depth_(mtp_depth),
      router_(spec.router),
      logits_(scope, {.modules = {{spec.router_name, spec.experts}},
                      .input_width = scope.hidden,
                      .role = Role::router,
                      .is_f32 = true}) {
  if (spec.router.has_bias) {
    bias_ = scope.within(spec.router_name)
                .declare(ParameterSpec::vector("e_score_correction_bias", spec.experts,
                                               Role::balancing_bias, Initializer::zeros));
  }
  const auto add_shared_gate = [&](const char* name, Index logits) {
    shared_gate_.emplace(scope, Linear::Layout{.modules = {{name, logits}},
                                               .input_width = scope.hidden,
                                               .role = Role::shared_expert_gate,
                                               .is_f32 = true});
  };
  if (spec.router.residual) {
    add_shared_gate("coefficient", 2);
    residual_bias_ = scope.declare(ParameterSpec::vector(
        "coefficient.bias", 2, Role::shared_expert_gate_bias, Initializer::zeros));
  } else if (spec.gates_shared_expert && spec.router.shared_width > 0) {
    add_shared_gate("shared_expert_gate", 1);
  }
}

Tensor RouterLayer::allocate_report(Arena& arena) const {
  return arena.allocate("router.report", DType::i64, {logits_.output_width() + 2});
}

void RouterLayer::forward(const Pass& pass, const Tensor& input, State& state) const {
  RoutingInputs inputs{.logits = {},
                       .sequence_length = pass.routing.sequence_length,
                       .mask = depth_ > 0 ? pass.batch.mtp[depth_ - 1].mask : Tensor(),
                       .bias = bias_ ? pass.parameters.value(*bias_) : Tensor(),
                       .previous_counts = pass.routing.previous_counts[layer_],
                       .rng = pass.routing.rng};
  inputs.rng.layer = layer_;
  const auto map = [&](const Tensor& from, const Tensor& to, Write write) {
    logits_.forward(pass, state.map, from, to, write);
  };
  state.router = router_.forward(pass.context, pass.saved, pass.purpose, map, input, inputs,
                                 unpack_report(state.packed_report));
  state.routed = {state.router.routing.chosen, state.router.routing.weights};
  if (!shared_gate_) return;

  const Index tokens = input.size(0);
  const Tensor logits =
      pass.saved.allocate("shared_gate.logits", DType::f32, {tokens, shared_gate_->output_width()});
  shared_gate_->forward(pass, state.shared_gate, input, logits);
  if (!residual_bias_) {
    state.shared.weights = logits;
    return gate_shared_forward(pass.context, logits);
  }
  state.mix = {logits, pass.parameters.value(*residual_bias_), state.routed.weights};
  state.routed.weights =
      pass.saved.allocate("shared_gate.routed", DType::f32, state.routed.weights.shape());
  state.shared.weights = pass.saved.allocate("shared_gate.shared", DType::f32, {tokens, 1});
  mix_residual_forward(pass.context, state.mix, {state.routed.weights, state.shared.weights});
}

void RouterLayer::backward_input(const Pass& pass, State& state, const MixedWeights& d_weights,
                                 const Tensor& d_input) const {
  Tensor d_gate_logits = d_weights.shared;
  if (residual_bias_) {
    d_gate_logits =
        pass.transient.allocate("shared_gate.d_logits", DType::f32, state.mix.logits.shape());
    state.mix.bias = pass.parameters.value(*residual_bias_);
    const auto [d_bias, write] = pass.parameters.gradient(*residual_bias_);
    mix_residual_backward(pass.context, state.mix, d_weights,
                          {d_gate_logits, d_bias, d_weights.routed}, write);
  } else if (shared_gate_) {
    gate_shared_backward(pass.context, state.shared.weights, d_gate_logits);
  }
  if (shared_gate_)
    shared_gate_->backward_input(pass, state.shared_gate, d_gate_logits, d_input,
                                 Write::accumulate);
  const auto map_back = [&](const Tensor& from, const Tensor& to, Write write) {
    logits_.backward_input(pass, state.map, from, to, write);
  };
  router_.backward_input(pass.context, pass.transient, map_back, state.router,
                         {d_weights.routed, pass.loss_weights.auxiliary, pass.loss_weights.z},
                         d_input);
}

void RouterLayer::backward_weights(const Pass& pass, const State& state) const {
  logits_.backward_weights(pass, state.map);
  if (shared_gate_) shared_gate_->backward_weights(pass, state.shared_gate);
}

}  // namespace turnout
