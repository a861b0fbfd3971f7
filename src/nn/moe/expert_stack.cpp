#include "nn/moe/expert_stack.h"

#include "nn/linear.h"

namespace turnout {

ExpertStack ExpertStack::routed(const ModuleScope& scope, Activation activation, const MoeSpec& moe,
                                Index hidden) {
  const Index width = moe.expert_width, both = activation.sides() * width;

  const auto stack = [&](const std::string& name, Index outputs, Index inputs, Role role) {
    ParameterSpec spec = ParameterSpec::expert_stack(name, moe.experts, outputs, inputs, role);
    spec.is_stored_transposed = moe.has_transposed_stacks;
    return LoraMatrix(scope, scope.declare(spec));
  };
  const std::string first = activation.gated ? "gate_up_proj" : "up_proj";
  ExpertStack experts{
      stack(first, both, hidden, activation.gated ? Role::expert_gate_up : Role::expert_up),
      stack("down_proj", hidden, width, Role::expert_down),
      {activation, hidden, width, true}};
  if (!moe.has_expert_biases) return experts;
  experts.biases_ = {
      scope.declare(ParameterSpec::expert_bias(first + "_bias", moe.experts, both)),
      scope.declare(ParameterSpec::expert_bias("down_proj_bias", moe.experts, hidden))};
  return experts;
}

ExpertStack ExpertStack::single(const ModuleScope& scope, const FeedForwardSpec& spec,
                                Index width) {
  const auto matrix = [&](const Linear::Layout& layout) {
    return LoraMatrix(scope, declare_weights(scope, layout));
  };
  Activation activation = spec.activation;
  activation.is_interleaved = false;
  Linear::Layout inputs{{}, scope.hidden};
  for (const std::string& name : spec.input_names)
    inputs.modules.emplace_back(name,
                                spec.activation.sides() * width / std::ssize(spec.input_names));
  return {matrix(inputs),
          matrix({{{spec.output_name, scope.hidden}}, width}),
          {activation, scope.hidden, width, false}};
}

ExpertWeights ExpertStack::weights(const Pass& pass) const {
  if (!biases_) return {gate_up_.value(pass), down_.value(pass)};
  return {gate_up_.value(pass), down_.value(pass), pass.parameters.value(biases_->gate_up),
          pass.parameters.value(biases_->down)};
}

ExpertStack::State ExpertStack::permute(const Pass& pass, const DispatchedTokens& tokens) const {
  const double save_factor = !pass.saves() ? 0 : tokens.routes.chosen ? pass.remat.save_factor : 1;
  State state;
  state.batch = sort_by_expert(pass.context, pass.saved, tokens, count(pass), options_.width,
                               save_factor, options_.activation);
  state.batch.low_rank = {gate_up_.low_rank(pass.saved, pass.precision, tokens.rows),
                          down_.low_rank(pass.saved, pass.precision, tokens.rows)};
  state.batch.lacks_low_rank = true;
  state.batch.masks = {gate_up_.mask(pass, tokens.indices), down_.mask(pass, tokens.indices)};
  return state;
}

Tensor ExpertStack::forward(const Pass& pass, State& state) const {
  const Tensor out =
      pass.transient.allocate("experts.out", pass.precision, state.batch.input.shape());
  const Arena::Scope scope(pass.context.workspace());
  experts_forward(pass.context, weights(pass), state.batch, out);
  state.batch.lacks_low_rank = false;
  return out;
}

void ExpertStack::backward_input(const Pass& pass, State& state, const Tensor& d_out,
                                 DType d_input_type) const {
  state.deltas =
      ExpertDeltas::allocate(pass.transient, state.batch, d_out, {.down = down_.is_trained(pass)});
  state.d_input = pass.transient.allocate("experts.d_input", d_input_type, d_out.shape());
  if (const Tensor& route_weights = state.batch.route_weights) {
    state.d_route_weights =
        pass.transient.allocate("router.d_weights", DType::f32, route_weights.shape());
  }
  const Arena::Scope scope(pass.context.workspace());
  experts_backward_input(pass.context, weights(pass), state.batch, state.deltas, state.d_input,
                         state.d_route_weights);
}

void ExpertStack::backward_weights(const Pass& pass, const State& state) const {
  down_.write_gradients(pass, [&](const Projection& gradient, Write write) {
    experts_backward_weights(pass.context, state.batch, state.deltas, {{}, gradient}, write);
  });
  gate_up_.write_gradients(pass, [&](const Projection& gradient, Write write) {
    experts_backward_weights(pass.context, state.batch, state.deltas, {gradient, {}}, write);
  });
  if (!biases_) return;
  for (const auto& [id, member] : {std::pair(biases_->gate_up, &ExpertWeights::gate_up_bias),
                                   {biases_->down, &ExpertWeights::down_bias}}) {
    const auto [gradient, write] = pass.parameters.gradient(id);
    ExpertWeights gradients{};
    gradients.*member = gradient;
    if (gradient)
      experts_backward_weights(pass.context, state.batch, state.deltas, gradients, write);
  }
}

}  // namespace turnout
