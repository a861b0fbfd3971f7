#pragma once

#include "backend/cuda/reduce.h"
#include "backend/cuda/views.h"
#include "ops/routing.h"

// What the router's kernels share. A warp takes a token, and each lane every 32nd expert. Scores
// are recomputed wherever they are needed, which costs less than storing and loading them.

namespace turnout::cuda {

constexpr int kRoutingWarps = 8;

/// exp(x), but as on the CPU, a result that would be subnormal is 0.
TURNOUT_DEVICE float score_exponential(float x) { return x < -87 ? 0 : expf(x); }

/// A sigmoid that is never 0, so that a token's scores have a sum to divide by.
TURNOUT_DEVICE float score_sigmoid(float x) { return 1 / (1 + expf(x < -80 ? 80 : -x)); }

/// The statistics that turn any logit of one row into its softmax.
struct RowSoftmax {
  float largest = 0, inverse_sum = 0, log_sum_exp = 0;

  static TURNOUT_DEVICE RowSoftmax of(const float* logits, int count) {
    float top = -INFINITY, sum = 0;
    for (int e = simt::lane(); e < count; e += simt::kWarp) top = fmaxf(top, logits[e]);
    top = reduce_warp(top, Maximum{});
    for (int e = simt::lane(); e < count; e += simt::kWarp) {
      sum += score_exponential(logits[e] - top);
    }
    sum = reduce_warp(sum, Sum{});
    return {top, 1 / sum, top + logf(sum)};
  }

  TURNOUT_DEVICE float operator()(float logit) const {
    return score_exponential(logit - largest) * inverse_sum;
  }
};

/// One token's scores.
struct RoutingScores {
  const float* logits;  // They include any noise.
  RowSoftmax softmax;
  bool is_sigmoid;

  TURNOUT_DEVICE float operator[](Index expert) const {
    return is_sigmoid ? score_sigmoid(logits[expert]) : softmax(logits[expert]);
  }
};

/// One token's term of the balance loss: mean = Σ score · aux_gradient / total, where `total` is
/// the sum of its scores.
struct BalanceTerm {
  float mean, total;
};

/// The arguments that the router's forward and backward kernels share.
struct RoutingCall {
  RoutingOptions options;
  Index tokens, first_token;
  int experts, top_k;
  const float *clean_logits, *logits;  // Only `logits` includes the Gaussian noise.
  Index *chosen, *selected;
  float* aux_gradient;
  Index part_length;  // This many tokens share a row of `aux_gradient`.

  template <class Visit>
  TURNOUT_DEVICE void for_each_token(const Visit& visit) const {
    const Index warps = Index{simt::blocks_x()} * kRoutingWarps;
    for (Index token = warp_in_grid(); token < tokens; token += warps) visit(token);
  }

  static TURNOUT_DEVICE Index warp_in_grid() {
    return Index{simt::block_x()} * kRoutingWarps + simt::warp();
  }

  TURNOUT_DEVICE bool is_sigmoid() const { return options.score == RoutingOptions::Score::sigmoid; }

  TURNOUT_DEVICE RowSoftmax clean_softmax(Index token) const {
    return RowSoftmax::of(clean_logits + token * experts, experts);
  }

  TURNOUT_DEVICE RoutingScores scores_of(Index token, const RowSoftmax& clean) const {
    const float* row = logits + token * experts;
    const bool differs = logits != clean_logits && !is_sigmoid();
    return {row, differs ? RowSoftmax::of(row, experts) : clean, is_sigmoid()};
  }

  TURNOUT_DEVICE const float* aux_gradient_of(Index token) const {
    return aux_gradient + Index{static_cast<int>(token) / static_cast<int>(part_length)} * experts;
  }

  TURNOUT_DEVICE BalanceTerm balance_term(Index token, const RoutingScores& scores) const {
    const float* row = aux_gradient_of(token);
    float along = 0, total = 0;
    for (int e = simt::lane(); e < experts; e += simt::kWarp) {
      const float score = scores[e];
      along += score * row[e];
      total += score;
    }
    total = is_sigmoid() ? reduce_warp(total, Sum{}) : 1;
    return {reduce_warp(along, Sum{}) / total, total};
  }

  /// The routes that a token's weights are normalised over.
  TURNOUT_DEVICE const Index* normalized_over(Index token) const {
    return (options.normalize_after_drop ? chosen : selected) + token * top_k;
  }

  /// The divisor of a token's weights, from each lane's partial sum of those scores. NaN stays NaN.
  TURNOUT_DEVICE float divisor_from(float share) const {
    if (!options.normalize) return 1;
    const float sum = reduce_warp(share, Sum{});
    const float divisor = sum + options.divisor_epsilon;
    return divisor < options.least_divisor ? options.least_divisor : divisor;
  }
};

struct AddRouterNoise {
  const float* clean;
  float* noisy;
  const CounterRng* random;
  Index first;
  float deviation;

  TURNOUT_DEVICE void operator()(Index i) const {
    noisy[i] = clean[i] + deviation * random->normal_pair(first + i).first;
  }
};

}  // namespace turnout::cuda
