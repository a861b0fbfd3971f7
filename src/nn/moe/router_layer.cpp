#include "nn/moe/router_layer.h"
#include <cmath>
#include "nn/sequence_split.h"
#include "ops/elementwise.h"
#include "ops/permute.h"
#include "ops/pointwise.h"
#include "ops/vocabulary.h"

namespace turnout {

namespace {

float inverse_root_width(const Tensor& rows) {
  return 1 / std::sqrt(static_cast<float>(rows.size(1)));
}

Tensor routing_mask(const MicroBatch& batch, Index mtp_depth) {
  if (batch.split != nullptr) return batch.split->whole().masks[mtp_depth];
  return mtp_depth > 0 ? batch.mtp[mtp_depth - 1].mask : Tensor();
}

}  // namespace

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

// A residual MoE's coefficient has DeepSpeed's name.
RouterLayer::RouterLayer(const ModuleScope& scope, const MoeSpec& spec, const NormSpec& norm,
                         Index mtp_depth)
    : layer_(scope.node.layer),
      depth_(mtp_depth),
      router_(spec.router),
      logits_(
          scope,
          {.modules = {{spec.router_name + (spec.has_router_scales ? ".proj" : ""), spec.experts}},
           .input_width = scope.hidden,
           .has_bias = spec.has_logit_bias,
           .role = Role::router,
           .is_f32 = true}) {
  if (spec.router.has_bias) {
    const std::string name = spec.balancing_bias_name.empty()
                                 ? spec.router_name + ".e_score_correction_bias"
                                 : spec.balancing_bias_name;
    bias_ = scope.declare(
        ParameterSpec::vector(name, spec.experts, Role::balancing_bias, Initializer::zeros));
  }
  if (spec.has_router_scales) {
    scales_ = {
        {scope, spec.router_name, scope.hidden, {.epsilon = norm.epsilon, .parameter = "scale"}},
        scope.within(spec.router_name)
            .declare(ParameterSpec::vector("per_expert_scale", spec.experts, Role::scale,
                                           Initializer::ones))};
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
                       .mask = routing_mask(pass.batch, depth_),
                       .bias = bias_ ? pass.parameters.value(*bias_) : Tensor(),
                       .previous_counts = pass.routing.previous_counts[layer_],
                       .rng = pass.routing.rng};
  inputs.rng.layer = layer_;
  const auto map = [&](const Tensor& from, const Tensor& to, Write write) {
    logits_.forward(pass, state.map, from, to, write);
  };
  if (scales_) {
    state.input = scales_->norm.forward(pass, pass.residual);
    scale_in_place(pass.context, state.input.out, inverse_root_width(input));
  }
  state.router = router_.forward(pass.context, pass.saved, pass.purpose, map,
                                 scales_ ? state.input.out : input, inputs,
                                 unpack_report(state.packed_report), pass.batch.split);
  state.routed = {state.router.routing.chosen, state.router.routing.weights};
  if (scales_) scale_routes(pass, scales_->per_expert, state);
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
  const RoutingGradients gradients{d_weights.routed, pass.loss_weights.auxiliary,
                                   pass.loss_weights.z};
  if (!scales_)
    return router_.backward_input(pass.context, pass.transient, map_back, state.router, gradients,
                                  d_input);

  scale_routes_backward(pass, scales_->per_expert, state, d_weights.routed);
  const Arena::Scope scope(pass.context.workspace());
  const Tensor d_normed =
      pass.context.workspace().allocate("router.d_input", DType::f32, d_input.shape());
  fill(pass.context, d_normed, 0);
  router_.backward_input(pass.context, pass.transient, map_back, state.router, gradients, d_normed);
  scale_in_place(pass.context, d_normed, inverse_root_width(d_normed));
  scales_->norm.backward(pass, state.input, d_normed, pass.residual);
}

// The scales are a table with one column, which the routes look up.
void RouterLayer::scale_routes(const Pass& pass, WeightId scales, State& state) {
  const auto& [chosen, weights] = state.routed;
  state.expert_scales = pass.saved.allocate("router.scales", DType::f32, weights.shape());
  const Tensor scaled = pass.saved.allocate("router.scaled", DType::f32, weights.shape());
  sum_rows(pass.context, pass.parameters.value(scales).as_column(), chosen.as_column(),
           state.expert_scales.as_column());
  pointwise_forward(pass.context, {}, {weights, state.expert_scales}, scaled);
  state.routed.weights = scaled;
}

// A dropped route has a weight of 0, so it adds nothing to the expert that it had selected.
void RouterLayer::scale_routes_backward(const Pass& pass, WeightId scales, const State& state,
                                        const Tensor& d_weights) {
  const Routing& routing = state.router.routing;
  const Arena::Scope scope(pass.context.workspace());
  const Tensor terms =
      pass.context.workspace().allocate("router.d_scales", DType::f32, d_weights.shape());
  pointwise_backward(pass.context, {}, {routing.weights, state.expert_scales}, d_weights,
                     {d_weights, terms});
  const auto [d_scales, write] = pass.parameters.gradient(scales);
  if (!d_scales) return;
  embed_backward(pass.context, terms.as_column(), routing.selected.flattened(), -1,
                 d_scales.as_column(), write);
}

void RouterLayer::backward_weights(const Pass& pass, const State& state) const {
  logits_.backward_weights(pass, state.map);
  if (shared_gate_) shared_gate_->backward_weights(pass, state.shared_gate);
}

}  // namespace turnout
