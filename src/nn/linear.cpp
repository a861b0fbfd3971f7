#include "nn/linear.h"

#include "ops/gemm.h"

namespace turnout {

WeightId declare_weights(const ModuleScope& scope, const Linear::Layout& layout) {
  std::vector<Parameter> parts;
  for (const auto& [name, width] : layout.modules) {
    parts.push_back({ParameterSpec::matrix(scope.prefix + name + ".weight", width,
                                           layout.input_width, layout.role)});
    parts.back().is_f32 = layout.is_f32;
    parts.back().takes_adapter = layout.takes_adapter;
  }
  return scope.parameters.declare(scope.node, parts);
}

Linear::Linear(const ModuleScope& scope, const Layout& layout)
    : input_width_(layout.input_width), matrix_(scope, declare_weights(scope, layout)) {
  std::vector<Parameter> biases;
  for (const auto& [name, width] : layout.modules) {
    output_width_ += width;
    biases.push_back({ParameterSpec::vector(scope.prefix + name + ".bias", width, Role::bias,
                                            Initializer::zeros)});
  }
  if (layout.has_bias) bias_ = scope.parameters.declare(scope.node, biases);
}

void Linear::forward(const Pass& pass, State& state, const Tensor& input, const Tensor& out,
                     Write write) const {
  const Arena::Scope scope(pass.context.workspace());
  const Projection projection = matrix_.value(pass);
  state = {input, matrix_.low_rank(pass.saved, projection.weight.dtype(), input.size(0))};
  const Tensor bias = bias_ ? pass.parameters.value(*bias_) : Tensor();
  if (const auto mask = matrix_.mask(pass, pass.batch.token_indices)) {
    project_with_dropout(pass.context, projection, *mask, bias, input, state.low_rank, out, write);
  } else {
    project(pass.context, projection, bias, input, state.low_rank, out, write);
  }
}

Tensor Linear::forward(const Pass& pass, State& state, const Tensor& input) const {
  const Tensor out = pass.rows(pass.saved, "linear.out", output_width());
  forward(pass, state, input, out);
  return out;
}

void Linear::backward_input(const Pass& pass, State& state, const Tensor& d_out,
                            const Tensor& d_input, Write write) const {
  const Arena::Scope scope(pass.context.workspace());
  state.d_out = d_out;
  state.d_low_rank = matrix_.low_rank(pass.transient, state.low_rank.dtype(), d_out.size(0));
  const Projection projection = matrix_.value(pass);
  if (const auto mask = matrix_.mask(pass, pass.batch.token_indices)) {
    project_back_with_dropout(pass.context, projection, *mask, d_out, state.d_low_rank, d_input,
                              write);
  } else {
    project(pass.context, transposed(projection), {}, d_out, state.d_low_rank, d_input, write);
  }
  if (bias_) sum_into_gradient(pass, d_out, *bias_);
}

// With LoRA's scale s, low_rank is s · x · Aᵀ and d_low_rank is s · d_out · B. So:
//   dW = d_outᵀ · x    dA = d_low_rankᵀ · x    dB = d_outᵀ · low_rank
// Under dropout, the x that A reads is masked.
void Linear::backward_weights(const Pass& pass, const State& state) const {
  const auto mask = matrix_.mask(pass, pass.batch.token_indices);
  matrix_.write_gradients(pass, [&](const Projection& gradient, Write write) {
    const auto gemm = [&](const Tensor& d_out, const Tensor& input, const Tensor& out) {
      if (out) matmul(pass.context, d_out.transposed(), input, out[0], write);
    };
    gemm(state.d_out, state.input, gradient.weight.dense());
    const Arena::Scope scope(pass.context.workspace());
    gemm(state.d_low_rank,
         mask && gradient.lora_a ? masked(pass.context, *mask, state.input) : state.input,
         gradient.lora_a);
    gemm(state.d_out, state.low_rank, gradient.lora_b);
  });
}

}  // namespace turnout
