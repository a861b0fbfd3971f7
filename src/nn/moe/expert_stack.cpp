#include "nn/moe/expert_stack.h"

#include "nn/linear.h"

namespace turnout {

ExpertStack ExpertStack::routed(Parameters& parameters, Index layer, const std::string& name,
                                const ModelConfig& config) {
  const Index width = config.expert_width;
  const auto stack = [&](const char* which, Index rows, Index columns) {
    return Matrix(
        parameters,
        parameters.declare({Node::experts, layer}, name + which, {config.experts, rows, columns}),
        config.finetune);
  };
  return {stack("gate_up_proj", 2 * width, config.hidden), stack("down_proj", config.hidden, width),
          width};
}

ExpertStack ExpertStack::single(Parameters& parameters, Index layer, const std::string& name,
                                Index width, const ModelConfig& config) {
  const auto matrix = [&](const Linear::Layout& layout) {
    return Matrix(parameters, declare_weights(parameters, {Node::experts, layer}, layout),
                  config.finetune);
  };
  return {matrix({{{name + "gate_proj", width}, {name + "up_proj", width}}, config.hidden}),
          matrix({{{name + "down_proj", config.hidden}}, width}), width};
}

Index ExpertStack::count(const Pass& pass) const {
  const Shape& shape = down_.shape(pass);
  return shape.ndim() == 3 ? shape[0] : 1;
}

ExpertStack::State ExpertStack::sort(const Pass& pass, const DispatchedTokens& arrivals) const {
  const double save_factor = !pass.saves()            ? 0
                             : arrivals.routes.chosen ? pass.remat.save_factor
                                                      : 1;
  State state;
  state.batch =
      sort_by_expert(pass.context, pass.saved, arrivals, count(pass), width_, save_factor);
  state.batch.low_rank = {gate_up_.low_rank(pass.saved, pass.precision, arrivals.rows),
                          down_.low_rank(pass.saved, pass.precision, arrivals.rows)};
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
