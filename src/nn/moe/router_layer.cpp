#include "nn/moe/router_layer.h"

#include <fmt/format.h>

namespace turnout {

Tensor allocate_report(Arena& arena, Index experts) {
  return arena.allocate("router.report", DType::i64, {experts + 2});
}

RoutingReport unpack_report(const Tensor& packed) {
  static_assert(kRouterLosses * sizeof(float) == sizeof(Index));
  const Index experts = packed.size(0) - 2;
  return {{packed.slice(0, experts + 1, 1).data(), DType::f32, {kRouterLosses}, packed.device()},
          packed.slice(0, 0, experts),
          packed.slice(0, experts, 1)};
}

// The bias has DeepSeek-V3's name, and the coefficient DeepSpeed's.
RouterLayer::RouterLayer(Parameters& parameters, const std::string& mlp, const ModelConfig& config,
                         Index layer)
    : layer_(layer),
      depth_(config.depth_of({Node::route, layer})),
      router_(config.router.options),
      map_(parameters, {Node::route, layer},
           {{{mlp + std::string(config.family->router), config.experts}},
            config.hidden,
            false,
            ParameterKind::router},
           config.finetune) {
  const NodeId site{Node::route, layer};
  const RouterOptions& options = config.router.options;
  if (options.has_bias) {
    bias_ = parameters.declare(
        site, fmt::format("{}{}.e_score_correction_bias", mlp, config.family->router),
        {config.experts}, ParameterKind::balancing_bias);
  }
  const auto share_by = [&](const char* name, Index logits) {
    shares_.emplace(
        parameters, site,
        Linear::Layout{{{mlp + name, logits}}, config.hidden, false, ParameterKind::router},
        config.finetune);
  };
  if (options.residual) {
    share_by("coefficient", 2);
    residual_bias_ = parameters.declare(site, mlp + "coefficient.bias", {2}, ParameterKind::bias);
  } else if (config.gates_shared_expert && options.shared_width > 0) {
    share_by("shared_expert_gate", 1);
  }
}

void RouterLayer::forward(const Pass& pass, const Tensor& input, State& state) const {
  RoutingInputs gate{.logits = {},
                     .sequence_length = pass.routing.sequence_length,
                     .mask = depth_ > 0 ? pass.batch.mtp[depth_ - 1].mask : Tensor(),
                     .bias = bias_ ? pass.parameters.value(*bias_) : Tensor(),
                     .previous_counts = pass.routing.previous_counts[layer_],
                     .draws = pass.routing.draws};
  gate.draws.layer = layer_;
  const auto map = [&](const Tensor& from, const Tensor& to, Write write) {
    map_.forward(pass, state.map, from, to, write);
  };
  state.router = router_.forward(pass.context, pass.saved, pass.purpose, map, input, gate,
                                 unpack_report(state.packed_report));
  state.routed = {state.router.routing.chosen, state.router.routing.weights};
  if (!shares_) return;

  const Index tokens = input.size(0);
  const Tensor logits =
      pass.saved.allocate("shares.logits", DType::f32, {tokens, shares_->output_width(pass)});
  shares_->forward(pass, state.shares, input, logits);
  if (!residual_bias_) {
    state.shared.weights = logits;
    return gate_shared_forward(pass.context, logits);
  }
  state.mix = {logits, pass.parameters.value(*residual_bias_), state.routed.weights};
  state.routed.weights =
      pass.saved.allocate("shares.routed", DType::f32, state.routed.weights.shape());
  state.shared.weights = pass.saved.allocate("shares.shared", DType::f32, {tokens, 1});
  mix_residual_forward(pass.context, state.mix, {state.routed.weights, state.shared.weights});
}

void RouterLayer::backward_input(const Pass& pass, State& state, const MixedWeights& d_weights,
                                 const Tensor& d_input) const {
  Tensor d_share_logits = d_weights.shared;
  if (residual_bias_) {
    d_share_logits =
        pass.transient.allocate("shares.d_logits", DType::f32, state.mix.logits.shape());
    state.mix.bias = pass.parameters.value(*residual_bias_);
    const auto [d_bias, write] = pass.parameters.gradient(*residual_bias_);
    mix_residual_backward(pass.context, state.mix, d_weights,
                          {d_share_logits, d_bias, d_weights.routed}, write);
  } else if (shares_) {
    gate_shared_backward(pass.context, state.shared.weights, d_share_logits);
  }
  if (shares_)
    shares_->backward_input(pass, state.shares, d_share_logits, d_input, Write::accumulate);
  const auto map_back = [&](const Tensor& from, const Tensor& to, Write write) {
    map_.backward_input(pass, state.map, from, to, write);
  };
  router_.backward_input(pass.context, pass.transient, map_back, state.router,
                         {d_weights.routed, pass.loss_weights.balance, pass.loss_weights.z},
                         d_input);
}

void RouterLayer::backward_weights(const Pass& pass, const State& state) const {
  map_.backward_weights(pass, state.map);
  if (shares_) shares_->backward_weights(pass, state.shares);
}

void RouterLayer::update_bias(Context& context, const Parameters& parameters, const Tensor& counts,
                              float rate) const {
  if (!bias_) return;
  const Parameter& bias = *parameters.weight(*bias_).parts.front();
  if (bias.is_frozen) return;
  update_router_bias(context, counts, rate, bias.value,
                     bias.placement.stored(parameters.rank()).range(0).first);
}

}  // namespace turnout
