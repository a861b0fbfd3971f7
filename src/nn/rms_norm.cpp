#include "nn/rms_norm.h"

namespace turnout {

RmsNorm::RmsNorm(const ModuleScope& scope, const std::string& name, Index width, float epsilon)
    : gain_(scope.declare(
          ParameterSpec::vector(name + ".weight", width, Role::norm_gain, Initializer::ones))),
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

}  // namespace turnout
