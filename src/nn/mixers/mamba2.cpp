#include "nn/mixers/mamba2.h"

#include "ops/elementwise.h"
#include "ops/pointwise.h"

namespace turnout {

Mamba2::Mamba2(const ModuleScope& scope, const Mamba2Spec& spec)
    : shape_(spec.shape),
      input_(scope, {{{"in_proj", shape_.value_width() + shape_.channels() + shape_.heads}},
                     scope.hidden,
                     spec.projection_bias}),
      core_(scope, {shape_, spec.convolution_bias, static_cast<float>(spec.min_step),
                    static_cast<float>(spec.max_step)}),
      norm_(scope, "norm", shape_.value_width(),
            {.epsilon = static_cast<float>(spec.norm_epsilon), .groups = spec.norm_groups}),
      output_(scope, {.modules = {{"out_proj", scope.hidden}},
                      .input_width = shape_.value_width(),
                      .has_bias = spec.projection_bias,
                      .takes_adapter = spec.adapts_output}) {}

RecurrentCore::Inputs Mamba2::core_inputs(const Tensor& projected) const {
  const Index z = shape_.value_width();
  return {projected.slice(1, z, shape_.channels()),
          projected.slice(1, z + shape_.channels(), shape_.heads),
          {}};
}

void Mamba2::forward(const Pass& pass, SavedState& saved, const Tensor& input) const {
  auto& state = saved.as<State>();
  state.projected = input_.forward(pass, state.input, input);
  state.scanned = pass.rows(pass.saved, "mamba.scanned", shape_.value_width());
  core_.forward(pass, state.core, core_inputs(state.projected), state.scanned);
  const Tensor gated = pass.rows(pass.saved, "mamba.gated", shape_.value_width());
  pointwise_forward(pass.context, {Pointwise::Function::silu},
                    {z_in(state.projected), state.scanned}, gated);
  state.normed = norm_.forward(pass, gated, gated);
  output_.forward(pass, state.output, gated, pass.residual, Write::accumulate);
}

void Mamba2::backward_input(const Pass& pass, SavedState& saved, const Tensor& d_out,
                            const Tensor& d_input) const {
  auto& state = saved.as<State>();
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  const Tensor d_projected = pass.rows(pass.transient, "mamba.d_projected", input_.output_width());
  const Tensor d_normed = pass.rows(workspace, "mamba.d_normed", shape_.value_width());
  const Tensor d_gated = pass.rows(workspace, "mamba.d_gated", shape_.value_width());
  output_.backward_input(pass, state.output, d_out, d_normed);
  fill(pass.context, d_gated, 0);
  norm_.backward(pass, state.normed, d_normed, d_gated);
  pointwise_backward(pass.context, {Pointwise::Function::silu},
                     {z_in(state.projected), state.scanned}, d_gated, {z_in(d_projected), d_gated});
  core_.backward(pass, state.core, core_inputs(state.projected), d_gated, core_inputs(d_projected));
  input_.backward_input(pass, state.input, d_projected, d_input);
}

void Mamba2::backward_weights(const Pass& pass, SavedState& saved) const {
  const auto& state = saved.as<State>();
  output_.backward_weights(pass, state.output);
  input_.backward_weights(pass, state.input);
}

}  // namespace turnout
