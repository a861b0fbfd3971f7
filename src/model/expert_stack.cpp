#include "model/expert_stack.h"

namespace turnout {

ExpertStack ExpertStack::routed(Parameters& parameters, const std::string& name, Index experts,
                                Index width, Index hidden) {
  const Shape down{experts, hidden, width};
  return {parameters.declare(name + "gate_up_proj", {experts, 2 * width, hidden}),
          parameters.declare(name + "down_proj", down), down};
}

ExpertStack ExpertStack::single(Parameters& parameters, const std::string& name, Index width,
                                Index hidden) {
  return {parameters.declare_stacked(
              {{name + "gate_proj.weight", width}, {name + "up_proj.weight", width}}, hidden),
          parameters.declare(name + "down_proj.weight", {hidden, width}),
          {1, hidden, width}};
}

ExpertWeights ExpertStack::as_experts(const Tensor& gate_up, const Tensor& down) const {
  const Shape gate_up_shape{down_shape_[0], 2 * down_shape_[2], down_shape_[1]};
  return {{gate_up ? gate_up.reshaped(gate_up_shape) : Tensor()},
          {down ? down.reshaped(down_shape_) : Tensor()}};
}

ExpertWeights ExpertStack::weights(const Pass& pass) const {
  return as_experts(pass.parameters.value(gate_up_), pass.parameters.value(down_));
}

ExpertStack::State ExpertStack::dispatch(const Pass& pass, const Tensor& input,
                                         const Routes& routes) const {
  const double save_factor = !pass.saves() ? 0 : routes.chosen ? pass.remat.save_factor : 1;
  State state;
  state.batch = turnout::dispatch(pass.context, pass.saved, input, routes, down_shape_[0],
                                  down_shape_[2], save_factor);
  return state;
}

Tensor ExpertStack::forward(const Pass& pass, const State& state) const {
  const Tensor out = pass.rows(pass.transient, "experts.out", down_shape_[1]);
  experts_forward(pass.context, weights(pass), state.batch, out);
  return out;
}

void ExpertStack::backward_input(const Pass& pass, State& state, const Tensor& d_out) const {
  state.deltas = ExpertDeltas::allocate(pass.transient, state.batch, d_out, {});
  state.d_input = pass.transient.allocate("experts.d_input", DType::f32, d_out.shape());
  if (const Tensor& route_weights = state.batch.route_weights) {
    state.d_route_weights =
        pass.transient.allocate("router.d_weights", DType::f32, route_weights.shape());
  }
  experts_backward_input(pass.context, weights(pass), state.batch, state.deltas, state.d_input,
                         state.d_route_weights);
}

void ExpertStack::backward_weights(const Pass& pass, const State& state) const {
  const GradientTarget gate_up = pass.parameters.gradient(gate_up_);
  const GradientTarget down = pass.parameters.gradient(down_);
  experts_backward_weights(pass.context, state.batch, state.deltas,
                           as_experts(gate_up.tensor, down.tensor), gate_up.write);
}

}  // namespace turnout
