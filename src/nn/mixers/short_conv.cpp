#include "nn/mixers/short_conv.h"

#include "ops/pointwise.h"

namespace turnout {

ShortConv::ShortConv(const ModuleScope& scope, const ShortConvSpec& spec)
    : hidden_(scope.hidden),
      convolution_(scope.within("conv"), hidden_, spec.taps, spec.has_bias),
      input_(scope, {{{"in_proj", 3 * hidden_}}, hidden_, spec.has_bias}),
      output_(scope, {{{"out_proj", hidden_}}, hidden_, spec.has_bias}) {}

ShortConv::Convolved ShortConv::convolve(const Pass& pass, const Tensor& projected) const {
  Arena& workspace = pass.context.workspace();
  const Convolved convolved{pass.rows(workspace, "short_conv.input", hidden_),
                            pass.rows(workspace, "short_conv.out", hidden_)};
  pointwise_forward(pass.context, {}, {part_of(projected, kB), part_of(projected, kX)},
                    convolved.input);
  convolution_.forward(pass, convolved.input, convolved.out);
  return convolved;
}

void ShortConv::forward(const Pass& pass, SavedState& saved, const Tensor& input) const {
  auto& state = saved.as<State>();
  const Arena::Scope scope(pass.context.workspace());
  state.projected = input_.forward(pass, state.input, input);
  const Tensor gated = pass.rows(pass.saved, "short_conv.gated", hidden_);
  pointwise_forward(pass.context, {},
                    {part_of(state.projected, kC), convolve(pass, state.projected).out}, gated);
  output_.forward(pass, state.output, gated, pass.residual, Write::accumulate);
}

void ShortConv::backward_input(const Pass& pass, SavedState& saved, const Tensor& d_out,
                               const Tensor& d_input) const {
  auto& state = saved.as<State>();
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  const Tensor& projected = state.projected;
  const Convolved convolved = convolve(pass, projected);
  const Tensor d_projected = pass.rows(pass.transient, "short_conv.d_projected", 3 * hidden_);
  const Tensor d_convolved = pass.rows(workspace, "short_conv.d_out", hidden_);
  const Tensor d_x = part_of(d_projected, kX);
  output_.backward_input(pass, state.output, d_out, d_convolved);
  pointwise_backward(pass.context, {}, {part_of(projected, kC), convolved.out}, d_convolved,
                     {part_of(d_projected, kC), d_convolved});
  convolution_.backward(pass, convolved.input, d_convolved, d_x);
  pointwise_backward(pass.context, {}, {part_of(projected, kB), part_of(projected, kX)}, d_x,
                     {part_of(d_projected, kB), d_x});
  input_.backward_input(pass, state.input, d_projected, d_input);
}

void ShortConv::backward_weights(const Pass& pass, SavedState& saved) const {
  const auto& state = saved.as<State>();
  output_.backward_weights(pass, state.output);
  input_.backward_weights(pass, state.input);
}

}  // namespace turnout
