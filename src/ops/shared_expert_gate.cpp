#include "ops/shared_expert_gate.h"

#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {
namespace {

void check_mix(const ResidualMix& mix, const MixedWeights& mixed) {
  const Index tokens = mixed.routed.size(0);
  check_dense("logits", mix.logits, DType::f32, {tokens, 2});
  if (mix.bias) check_dense("bias", mix.bias, DType::f32, {2});
  check_dense("routed", mixed.routed, DType::f32, {tokens, mixed.routed.size(1)});
  check_dense("route_weights", mix.route_weights, DType::f32, mixed.routed.shape());
  check_dense("shared", mixed.shared, DType::f32, {tokens, 1});
}

}  // namespace

void mix_residual_forward(Context& context, const ResidualMix& mix, const MixedWeights& out) {
  check_mix(mix, out);
  kernels_of(context).mix_residual_forward(context, mix, out);
}

void mix_residual_backward(Context& context, const ResidualMix& mix, const MixedWeights& d_out,
                           const ResidualMix& gradients, Write write) {
  check_mix(mix, d_out);
  check_mix(gradients, d_out);
  kernels_of(context).mix_residual_backward(context, mix, d_out, gradients, write);
}

void gate_shared_forward(Context& context, const Tensor& logits) {
  check_dense("logits", logits, DType::f32, {logits.size(0), 1});
  kernels_of(context).gate_shared_forward(context, logits);
}

void gate_shared_backward(Context& context, const Tensor& shares, const Tensor& gradient) {
  check_dense("shares", shares, DType::f32, {shares.size(0), 1});
  check_dense("gradient", gradient, DType::f32, shares.shape());
  kernels_of(context).gate_shared_backward(context, shares, gradient);
}

}  // namespace turnout
