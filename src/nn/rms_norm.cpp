#include "nn/rms_norm.h"

#include "ops/elementwise.h"

namespace turnout {

RmsNorm::RmsNorm(Parameters& parameters, NodeId site, std::string name, Index width, float epsilon)
    : gain_(parameters.declare(site, std::move(name), {width}, ParameterKind::gain)),
      epsilon_(epsilon) {}

RmsNorm::Saved RmsNorm::forward(const Pass& pass, const Tensor& input, const Tensor& out) const {
  const Saved saved{{pass.rows(pass.saved, "norm.normalized", input.size(1)),
                     pass.saved.allocate("norm.inverse_rms", DType::f32, {input.size(0)})},
                    out ? out : pass.rows(pass.saved, "norm.out", input.size(1))};
  rms_norm_forward(pass.context, input, pass.parameters.value(gain_), epsilon_, saved.norm,
                   saved.out);
  return saved;
}

void RmsNorm::backward(const Pass& pass, const Saved& saved, const Tensor& d_out,
                       const Tensor& d_input) const {
  const auto [d_gain, write] = pass.parameters.gradient(gain_);
  rms_norm_backward(pass.context, saved.norm, pass.parameters.value(gain_), d_out, d_input, d_gain,
                    write);
}

Tensor branch_gradient(const Pass& pass) {
  const Tensor gradient = pass.rows(pass.transient, "branch.d_out", pass.residual.size(1));
  copy(pass.context, pass.residual, gradient);
  return gradient;
}

}  // namespace turnout
