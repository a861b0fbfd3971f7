#include "ops/norm.h"

#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {
namespace {

void check_norm(const NormSaved& saved, const Tensor& weight, const Shape& shape) {
  check_rows("normalized", saved.normalized, {shape[0], shape[1]});
  check_dense("inverse_rms", saved.inverse_rms, DType::f32, {shape[0]});
  check_dense("weight", weight, DType::f32, {shape[1]});
}

}  // namespace

void rms_norm_forward(Context& context, const Tensor& input, const Tensor& weight, float epsilon,
                      const NormSaved& saved, const Tensor& out) {
  check_norm(saved, weight, input.shape());
  check_rows("input", input, saved.normalized.shape());
  check_rows("out", out, input.shape());
  kernels_of(context).rms_norm_forward(context, input, weight, epsilon, saved, out);
}

void rms_norm_backward(Context& context, const NormSaved& saved, const Tensor& weight,
                       const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight,
                       Write write) {
  check_norm(saved, weight, d_out.shape());
  check_rows("d_out", d_out, saved.normalized.shape());
  check_rows("d_input", d_input, d_out.shape());
  if (d_weight) check_rows("d_weight", d_weight, weight.shape());
  kernels_of(context).rms_norm_backward(context, saved, weight, d_out, d_input, d_weight, write);
}

}  // namespace turnout
