#include "nn/linear.h"

#include "ops/gemm.h"

namespace turnout {

WeightId declare_weights(Parameters& parameters, NodeId site, const Linear::Layout& layout) {
  std::vector<Parameter> parts;
  parts.reserve(layout.modules.size());
  for (const auto& [name, width] : layout.modules)
    parts.push_back({name + ".weight", {width, layout.input_width}, layout.kind});
  return parameters.declare_stacked(site, parts);
}

Linear::Linear(Parameters& parameters, NodeId site, const Layout& layout,
               const FinetuneSpec& finetune)
    : matrix_(parameters, declare_weights(parameters, site, layout), finetune) {
  if (!layout.has_bias) return;
  std::vector<Parameter> parts;
  parts.reserve(layout.modules.size());
  for (const auto& [name, width] : layout.modules)
    parts.push_back({name + ".bias", {width}, ParameterKind::bias});
  bias_ = parameters.declare_stacked(site, parts);
}

void Linear::forward(const Pass& pass, State& state, const Tensor& input, const Tensor& out,
                     Write write) const {
  const Arena::Scope scope(pass.context.workspace());
  const Projection projection = matrix_.value(pass);
  state = {input, matrix_.low_rank(pass.saved, projection.weight.dtype(), input.size(0))};
  project(pass.context, projection, bias_ ? pass.parameters.value(*bias_) : Tensor(), input,
          state.low_rank, out, write);
}

Tensor Linear::forward(const Pass& pass, State& state, const Tensor& input) const {
  const Tensor out = pass.rows(pass.saved, "linear.out", output_width(pass));
  forward(pass, state, input, out);
  return out;
}

void Linear::backward_input(const Pass& pass, State& state, const Tensor& d_out,
                            const Tensor& d_input, Write write) const {
  const Arena::Scope scope(pass.context.workspace());
  state.d_out = d_out;
  state.d_low_rank = matrix_.low_rank(pass.transient, state.low_rank.dtype(), d_out.size(0));
  project(pass.context, transposed(matrix_.value(pass)), {}, d_out, state.d_low_rank, d_input,
          write);
  if (!bias_) return;
  const auto [d_bias, bias_write] = pass.parameters.gradient(*bias_);
  if (d_bias) sum_columns(pass.context, d_out, d_bias, bias_write);
}

// Both low-rank sides already carry the adapter's scale.
void Linear::backward_weights(const Pass& pass, const State& state) const {
  matrix_.write_gradients(pass, [&](const Projection& gradient, Write write) {
    const auto product = [&](const Tensor& d_out, const Tensor& input, const Tensor& out) {
      if (out) matmul(pass.context, d_out.transposed(), input, out[0], write);
    };
    product(state.d_out, state.input, gradient.weight);
    product(state.d_low_rank, state.input, gradient.lora_a);
    product(state.d_out, state.low_rank, gradient.lora_b);
  });
}

}  // namespace turnout
