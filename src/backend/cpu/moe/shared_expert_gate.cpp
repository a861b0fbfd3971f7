#include <cmath>

#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/simd/simd.h"

namespace turnout::cpu {

namespace {

struct MixShares {
  float routed, shared;

  MixShares(const ResidualMix& mix, Index token) {
    const auto* logits = mix.logits.row<float>(token);
    const auto* bias = mix.bias.data<float>();
    const float lead = (logits[0] + bias[0]) - (logits[1] + bias[1]);
    routed = 1 / (1 + std::exp(-lead));
    shared = 1 / (1 + std::exp(lead));
  }
};

}  // namespace

void mix_residual_forward(Context& context, const ResidualMix& mix, const MixedWeights& out) {
  const Index top_k = out.routed.size(1);
  parallel_rows(context, {out.routed.size(0), top_k}, [&](Index token, Index, int) {
    const MixShares shares(mix, token);
    for (Index i = 0; i < top_k; ++i) {
      out.routed.row<float>(token)[i] = shares.routed * mix.route_weights.row<float>(token)[i];
    }
    *out.shared.row<float>(token) = shares.shared;
  });
}

void mix_residual_backward(Context& context, const ResidualMix& mix, const MixedWeights& d_out,
                           const ResidualMix& gradients, Write write) {
  const Index top_k = d_out.routed.size(1);
  const Arena::Scope scope(context.workspace());
  const auto blocks = RowBlocks::for_sums(d_out.routed.size(0), top_k);
  const BlockSums bias_sums(context, blocks, 2);
  parallel_rows(context, blocks, [&](Index token, Index, int) {
    const MixShares shares(mix, token);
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
    simd_of(context).scale(d_logits, 1, bias_sums.for_row(token), 2, true);
  });
  bias_sums.add_up(gradients.bias, write);
}

void gate_shared_forward(Context& context, const Tensor& logits) {
  if (context.is_dry_run()) return;
  simd_of(context).sigmoid(logits.data<float>(), logits.data<float>(), logits.size(0));
}

void gate_shared_backward(Context& context, const Tensor& shares, const Tensor& gradient) {
  parallel_rows(context, {shares.size(0), 1}, [&](Index token, Index, int) {
    const float share = *shares.row<float>(token);
    *gradient.row<float>(token) *= share * (1 - share);
  });
}

}  // namespace turnout::cpu
