#pragma once

#include "backend/cuda/moe/routing_scores.h"

// The kernels of ops/shared_expert_gate.h. Each index of a ForEach takes one token.

namespace turnout::cuda {

struct ResidualShares {
  float routed, shared;
};

struct ResidualInputs {
  const float *logits, *bias, *route_weights;
  Index top_k;

  TURNOUT_DEVICE ResidualShares shares_of(Index token) const {
    const float lead = (logits[2 * token] + bias[0]) - (logits[2 * token + 1] + bias[1]);
    return {1 / (1 + expf(-lead)), 1 / (1 + expf(lead))};
  }
};

struct MixResidual {
  ResidualInputs mix;
  float *routed, *shared;

  TURNOUT_DEVICE void operator()(Index token) const {
    const ResidualShares shares = mix.shares_of(token);
    for (Index i = token * mix.top_k; i < (token + 1) * mix.top_k; ++i) {
      routed[i] = shares.routed * mix.route_weights[i];
    }
    shared[token] = shares.shared;
  }
};

struct MixResidualBackward {
  ResidualInputs mix;
  const float *d_routed, *d_shared;
  float *d_logits, *d_route_weights;

  TURNOUT_DEVICE void operator()(Index token) const {
    const ResidualShares shares = mix.shares_of(token);
    float d_lead = -d_shared[token];
    for (Index i = token * mix.top_k; i < (token + 1) * mix.top_k; ++i) {
      const float d_weight = d_routed[i];
      d_lead += d_weight * mix.route_weights[i];
      d_route_weights[i] = d_weight * shares.routed;
    }
    d_lead *= shares.routed * shares.shared;
    d_logits[2 * token] = d_lead;
    d_logits[2 * token + 1] = -d_lead;
  }
};

/// Sums the bias's gradient in one block. The second logit's gradient is the first's negative, so
/// one sum gives both.
struct SumResidualBias {
  static constexpr int kThreads = 256;

  struct Shared {
    double partials[kThreads / simt::kWarp];
  };

  const float* d_logits;
  Index tokens;
  float* d_bias;
  bool accumulates;

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    double sum = 0;
    for (Index token = simt::thread(); token < tokens; token += kThreads) {
      sum += d_logits[2 * token];
    }
    const auto total = static_cast<float>(reduce_block(sum, shared.partials, Sum{}));
    if (simt::thread() != 0) return;
    d_bias[0] = (accumulates ? d_bias[0] : 0) + total;
    d_bias[1] = (accumulates ? d_bias[1] : 0) - total;
  }
};

struct GateShared {
  float* logits;

  TURNOUT_DEVICE void operator()(Index token) const {
    logits[token] = score_sigmoid(logits[token]);
  }
};

struct GateSharedBackward {
  const float* shares;
  float* gradient;

  TURNOUT_DEVICE void operator()(Index token) const {
    gradient[token] *= shares[token] * (1 - shares[token]);
  }
};

}  // namespace turnout::cuda
