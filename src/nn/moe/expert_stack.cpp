#include "nn/moe/expert_stack.h"

#include "nn/linear.h"

namespace turnout {

ExpertStack ExpertStack::routed(const ModuleScope& scope, Index experts, Index width) {
  const auto stack = [&](const char* name, Index outputs, Index inputs, Role role) {
    return LoraMatrix(
        scope, scope.declare(ParameterSpec::expert_stack(name, experts, outputs, inputs, role)));
  };
  return {stack("gate_up_proj", 2 * width, scope.hidden, Role::expert_gate_up),
          stack("down_proj", scope.hidden, width, Role::expert_down), width, true};
}

ExpertStack ExpertStack::single(const ModuleScope& scope, Index width) {
  const auto matrix = [&](const Linear::Layout& layout) {
    return LoraMatrix(scope, declare_weights(scope, layout));
  };
  return {matrix({{{"gate_proj", width}, {"up_proj", width}}, scope.hidden}),
          matrix({{{"down_proj", scope.hidden}}, width}), width, false};
}

ExpertStack::State ExpertStack::permute(const Pass& pass, const DispatchedTokens& tokens) const {
  const double save_factor = !pass.saves() ? 0 : tokens.routes.chosen ? pass.remat.save_factor : 1;
  State state;
  state.batch = sort_by_expert(pass.context, pass.saved, tokens, count(pass), width_, save_factor);
  state.batch.low_rank = {gate_up_.low_rank(pass.saved, pass.precision, tokens.rows),
                          down_.low_rank(pass.saved, pass.precision, tokens.rows)};
  state.batch.lacks_low_rank = true;
  return state;
}

Tensor ExpertStack::forward(const Pass& pass, State& state) const {
  const Tensor out =
      pass.transient.allocate("experts.out", pass.precision, state.batch.input.shape());
  const Arena::Scope scope(pass.context.workspace());
  experts_forward(pass.context, {gate_up_.value(pass), down_.value(pass)}, state.batch, out);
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
  experts_backward_input(pass.context, {gate_up_.value(pass), down_.value(pass)}, state.batch,
                         state.deltas, state.d_input, state.d_route_weights);
}

void ExpertStack::backward_weights(const Pass& pass, const State& state) const {
  down_.write_gradients(pass, [&](const Projection& gradient, Write write) {
    experts_backward_weights(pass.context, state.batch, state.deltas, {{}, gradient}, write);
  });
  gate_up_.write_gradients(pass, [&](const Projection& gradient, Write write) {
    experts_backward_weights(pass.context, state.batch, state.deltas, {gradient, {}}, write);
  });
}

}  // namespace turnout
