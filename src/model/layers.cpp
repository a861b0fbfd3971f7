#include "model/layers.h"

#include "kernels/elementwise.h"
#include "kernels/gemm.h"

namespace turnout {

BranchNorm::BranchNorm(Parameters& parameters, Site site, std::string name,
                       const ModelConfig& config)
    : gain_(parameters.declare(site, std::move(name), {config.hidden}, ParameterKind::gain)),
      epsilon_(static_cast<float>(config.norm_epsilon)) {}

NormSaved allocate_norm(const Pass& pass) {
  return {pass.rows(pass.saved, "norm.normalized", pass.stream.size(1)),
          pass.saved.allocate("norm.inverse_rms", DType::f32, {pass.batch.size()})};
}

BranchNorm::Saved BranchNorm::forward(const Pass& pass) const {
  const Saved saved{allocate_norm(pass), pass.rows(pass.saved, "norm.out", pass.stream.size(1))};
  rms_norm_forward(pass.context, pass.stream, pass.parameters.value(gain_), epsilon_, saved.norm,
                   saved.out);
  return saved;
}

void BranchNorm::backward(const Pass& pass, const Saved& saved, const Tensor& d_out) const {
  const auto [d_gain, write] = pass.parameters.gradient(gain_);
  rms_norm_backward(pass.context, saved.norm, pass.parameters.value(gain_), d_out, pass.stream,
                    d_gain, write);
}

Tensor branch_gradient(const Pass& pass) {
  const Tensor gradient = pass.rows(pass.transient, "branch.d_out", pass.stream.size(1));
  copy(pass.context, pass.stream, gradient);
  return gradient;
}

void linear_weight_gradient(const Pass& pass, WeightId weight, const Tensor& d_out,
                            const Tensor& input) {
  const auto [d_weight, write] = pass.parameters.gradient(weight);
  if (d_weight) matmul(pass.context, d_out.transposed(), input, d_weight, write);
}

}  // namespace turnout
