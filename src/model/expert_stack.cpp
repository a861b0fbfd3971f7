#include "model/expert_stack.h"

namespace turnout {
namespace {

Projection as_stack(const Tensor& matrices) {
  return {matrices.rank() == 2 ? matrices.reshaped({1, matrices.size(0), matrices.size(1)})
                               : matrices};
}

}  // namespace

ExpertStack ExpertStack::routed(Parameters& parameters, Index layer, const std::string& name,
                                Index experts, Index width, Index hidden) {
  const Site site{Node::experts, layer};
  return {parameters.declare(site, name + "gate_up_proj", {experts, 2 * width, hidden}),
          parameters.declare(site, name + "down_proj", {experts, hidden, width}), width};
}

ExpertStack ExpertStack::single(Parameters& parameters, Index layer, const std::string& name,
                                Index width, Index hidden) {
  const Site site{Node::experts, layer};
  return {parameters.declare_stacked(
              site, {{name + "gate_proj.weight", width}, {name + "up_proj.weight", width}}, hidden),
          parameters.declare(site, name + "down_proj.weight", {hidden, width}), width};
}

Index ExpertStack::count(const Pass& pass) const {
  const Shape& shape = pass.parameters.weight(down_).shape;
  return shape.rank() == 3 ? shape[0] : 1;
}

ExpertWeights ExpertStack::weights(const Pass& pass) const {
  return {as_stack(pass.parameters.value(gate_up_)), as_stack(pass.parameters.value(down_))};
}

ExpertStack::State ExpertStack::sort(const Pass& pass, const Arrivals& arrivals) const {
  const double save_factor = !pass.saves()            ? 0
                             : arrivals.routes.chosen ? pass.remat.save_factor
                                                      : 1;
  State state;
  state.batch =
      sort_by_expert(pass.context, pass.saved, arrivals, count(pass), width_, save_factor);
  return state;
}

Tensor ExpertStack::forward(const Pass& pass, const State& state) const {
  const Tensor out =
      pass.transient.allocate("experts.out", pass.precision, state.batch.input.shape());
  experts_forward(pass.context, weights(pass), state.batch, out);
  return out;
}

void ExpertStack::backward_input(const Pass& pass, State& state, const Tensor& d_out,
                                 DType d_input_type) const {
  state.deltas = ExpertDeltas::allocate(pass.transient, state.batch, d_out, {});
  state.d_input = pass.transient.allocate("experts.d_input", d_input_type, d_out.shape());
  if (const Tensor& route_weights = state.batch.route_weights) {
    state.d_route_weights =
        pass.transient.allocate("router.d_weights", DType::f32, route_weights.shape());
  }
  experts_backward_input(pass.context, weights(pass), state.batch, state.deltas, state.d_input,
                         state.d_route_weights);
}

// One at a time, because a split weight's gradient starts afresh while a whole one's accumulates.
void ExpertStack::backward_weights(const Pass& pass, const State& state) const {
  const GradientTarget down = pass.parameters.gradient(down_);
  experts_backward_weights(pass.context, state.batch, state.deltas, {{}, as_stack(down.tensor)},
                           down.write);
  const GradientTarget gate_up = pass.parameters.gradient(gate_up_);
  experts_backward_weights(pass.context, state.batch, state.deltas, {as_stack(gate_up.tensor), {}},
                           gate_up.write);
}

}  // namespace turnout
