#include "nn/rms_norm.h"

#include "ops/elementwise.h"

namespace turnout {

RmsNorm::RmsNorm(const ModuleScope& scope, const std::string& name, Index width,
                 const NormSpec& spec)
    : width_(width),
      spec_(spec),
      weight_(scope.within(name).declare(
          ParameterSpec::vector(spec.parameter, width, Role::norm_gain,
                                spec.is_zero_centered ? Initializer::zeros : Initializer::ones))),
      constant_(spec.is_zero_centered ? 1 : 0) {}

Tensor RmsNorm::gain(const Pass& pass) const {
  if (weight_ && constant_ == 0) return pass.parameters.value(*weight_);
  const Tensor sum = pass.context.workspace().allocate("norm.gain", DType::f32, {width_});
  fill(pass.context, sum, constant_);
  if (weight_) copy(pass.context, pass.parameters.value(*weight_), sum, Write::accumulate);
  return sum;
}

Tensor RmsNorm::part(const Tensor& tensor, Index group) const {
  const Index size = width_ / spec_.groups;
  return tensor ? tensor.slice(tensor.ndim() - 1, group * size, size) : tensor;
}

NormSaved RmsNorm::part(const NormSaved& saved, Index group) const {
  return {part(saved.normalized, group), saved.inverse_rms[group]};
}

RmsNorm::Saved RmsNorm::forward(const Pass& pass, const Tensor& input, const Tensor& out) const {
  const Shape& shape = input.shape();
  const Saved saved{{pass.saved.allocate("norm.normalized", pass.precision, shape),
                     pass.saved.allocate("norm.inverse_rms", DType::f32, {spec_.groups, shape[0]})},
                    out ? out : pass.saved.allocate("norm.out", pass.precision, shape)};
  const Arena::Scope scope(pass.context.workspace());
  const Tensor gains = gain(pass);
  for (Index group = 0; group < spec_.groups; ++group) {
    rms_norm_forward(pass.context, part(input, group), part(gains, group), spec_.epsilon,
                     part(saved.norm, group), part(saved.out, group));
  }
  return saved;
}

void RmsNorm::backward(const Pass& pass, const Saved& saved, const Tensor& d_out,
                       const Tensor& d_input) const {
  const auto [d_gain, write] = weight_ ? pass.parameters.gradient(*weight_) : GradientTarget{};
  const Arena::Scope scope(pass.context.workspace());
  const Tensor gains = gain(pass);
  for (Index group = 0; group < spec_.groups; ++group) {
    rms_norm_backward(pass.context, part(saved.norm, group), part(gains, group), part(d_out, group),
                      part(d_input, group), part(d_gain, group), write);
  }
}

Tensor RmsNorm::input_gradient(const Pass& pass, const Saved& saved, const Tensor& d_out) const {
  const Tensor d_input = pass.transient.allocate("norm.d_input", pass.precision, d_out.shape());
  fill(pass.context, d_input, 0);
  backward(pass, saved, d_out, d_input);
  return d_input;
}

RmsNorm::Saved RmsNorm::forward_heads(const Pass& pass, const Tensor& heads) const {
  const Tensor out = pass.saved.allocate("norm.out", pass.precision, heads.shape());
  copy_part(pass.context, heads, out);
  const Tensor rows = out.reshaped({heads.size(0) * heads.size(1), width_});
  return {forward(pass, rows, rows).norm, out};
}

void RmsNorm::backward_heads(const Pass& pass, const Saved& saved, const Tensor& d_out,
                             const Tensor& d_input, Write write) const {
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  Tensor packed = d_out;
  if (!d_out.is_contiguous()) {
    packed = workspace.allocate("norm.d_out", d_out.dtype(), d_out.shape());
    copy_part(pass.context, d_out, packed);
  }
  const Tensor sum = workspace.allocate("norm.d_input", d_input.dtype(), d_input.shape());
  write == Write::accumulate ? copy_part(pass.context, d_input, sum) : fill(pass.context, sum, 0);
  const Shape& rows = saved.norm.normalized.shape();
  backward(pass, saved, packed.reshaped(rows), sum.reshaped(rows));
  copy_part(pass.context, sum, d_input);
}

}  // namespace turnout
