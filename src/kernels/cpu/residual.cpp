#include "kernels/residual.h"

#include <cmath>

#include "kernels/checks.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/simd/simd.h"

namespace turnout {

using namespace cpu;

namespace {

struct Shares {
  float routed, shared;

  Shares(const ResidualMix& mix, Index token) {
    const auto* logits = mix.logits.row<float>(token);
    const auto* bias = mix.bias.data<float>();
    const float lead = (logits[0] + bias[0]) - (logits[1] + bias[1]);
    routed = 1 / (1 + std::exp(-lead));
    shared = 1 / (1 + std::exp(lead));
  }
};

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
  const Index top_k = out.routed.size(1);
  parallel_rows(context, {out.routed.size(0), top_k}, [&](Index token, Index, int) {
    const Shares shares(mix, token);
    for (Index i = 0; i < top_k; ++i) {
      out.routed.row<float>(token)[i] = shares.routed * mix.route_weights.row<float>(token)[i];
    }
    *out.shared.row<float>(token) = shares.shared;
  });
}

void mix_residual_backward(Context& context, const ResidualMix& mix, const MixedWeights& d_out,
                           const ResidualMix& gradients, Write write) {
  check_mix(mix, d_out);
  check_mix(gradients, d_out);
  const Index top_k = d_out.routed.size(1);
  const Arena::Scope scope(context.workspace());
  const RowBlocks blocks(d_out.routed.size(0), top_k);
  const BlockSums bias_sums(context, blocks, 2);
  parallel_rows(context, blocks, [&](Index token, Index, int) {
    const Shares shares(mix, token);
    float d_lead = -*d_out.shared.row<float>(token);
    for (Index i = 0; i < top_k; ++i) {
      const float d_weight = d_out.routed.row<float>(token)[i];
      d_lead += d_weight * mix.route_weights.row<float>(token)[i];
      gradients.route_weights.row<float>(token)[i] = d_weight * shares.routed;
    }
    d_lead *= shares.routed * shares.shared;
    auto* d_logits = gradients.logits.row<float>(token);
    d_logits[0] = d_lead;
    d_logits[1] = -d_lead;
    context.simd().scale(d_logits, 1, bias_sums.for_row(token), 2, true);
  });
  bias_sums.add_up(gradients.bias, write);
}

void gate_shared_forward(Context& context, const Tensor& logits) {
  check_dense("logits", logits, DType::f32, {logits.size(0), 1});
  if (context.device() == Device::none) return;
  context.simd().sigmoid(logits.data<float>(), logits.data<float>(), logits.size(0));
}

void gate_shared_backward(Context& context, const Tensor& shares, const Tensor& gradient) {
  check_dense("shares", shares, DType::f32, {shares.size(0), 1});
  check_dense("gradient", gradient, DType::f32, shares.shape());
  parallel_rows(context, {shares.size(0), 1}, [&](Index token, Index, int) {
    const float share = *shares.row<float>(token);
    *gradient.row<float>(token) *= share * (1 - share);
  });
}

}  // namespace turnout
