#pragma once

#include "backend/cuda/moe/routing_scores.h"
#include "ops/routing_capacity.h"

// The kernels for the route weights and the two auxiliary losses, and for their gradient.

namespace turnout::cuda {

struct LossSums {
  double balance = 0, squares = 0;
};

/// Turns the routes' scores into weights, and sums the losses' terms of each block's tokens.
struct WeighRoutes {
  static constexpr int kThreads = kRoutingWarps * simt::kWarp;

  struct Shared {
    double balance[kRoutingWarps], squares[kRoutingWarps];
  };

  RoutingCall call;
  const RowSoftmax* softmaxes;
  float* weights;
  LossSums* block_sums;

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    LossSums sums;
    call.for_each_token([&](Index token) {
      if (call.selected[token * call.top_k] < 0) return;
      weigh(token);
      const RoutingScores scores{call.logits + token * call.experts, softmaxes[token],
                                 call.is_sigmoid()};
      const double log_sum_exp = scores.softmax.log_sum_exp;
      sums.balance += call.balance_term(token, scores).mean;
      sums.squares += log_sum_exp * log_sum_exp;
    });
    if (simt::lane() == 0) {
      shared.balance[simt::warp()] = sums.balance;
      shared.squares[simt::warp()] = sums.squares;
    }
    simt::sync_block();
    if (simt::thread() != 0) return;
    for (int warp = 1; warp < kRoutingWarps; ++warp) {
      sums.balance += shared.balance[warp];
      sums.squares += shared.squares[warp];
    }
    block_sums[simt::block_x()] = sums;
  }

  TURNOUT_DEVICE void weigh(Index token) const {
    float* row = weights + token * call.top_k;
    float share = 0;
    for (int place = simt::lane(); place < call.top_k; place += simt::kWarp) {
      if (call.normalized_over(token)[place] >= 0) share += row[place];
    }
    const float divisor = call.divisor_from(share);
    for (int place = simt::lane(); place < call.top_k; place += simt::kWarp) {
      const bool is_kept = call.chosen[token * call.top_k + place] >= 0;
      row[place] = is_kept ? row[place] / divisor * call.options.scale : 0;
    }
  }
};

/// Adds up the blocks' losses and counts the dropped routes. It runs as one warp.
struct FinishRoutingReport {
  static constexpr int kThreads = simt::kWarp;

  RoutingCall call;
  const LossSums* block_sums;
  int blocks;
  const int* real_tokens;
  const Index* counts;
  float* losses;
  Index* dropped;

  TURNOUT_DEVICE void operator()() const {
    LossSums sums;
    for (int block = simt::lane(); block < blocks; block += simt::kWarp) {
      sums.balance += block_sums[block].balance;
      sums.squares += block_sums[block].squares;
    }
    sums = {reduce_warp(sums.balance, Sum{}), reduce_warp(sums.squares, Sum{})};
    const Index capacity = capacity_of(call.options, *real_tokens, call.experts);
    Index excess = 0;
    for (int e = simt::lane(); e < call.experts; e += simt::kWarp) {
      if (counts[e] > capacity) excess += counts[e] - capacity;
    }
    excess = reduce_warp(excess, Sum{});
    if (simt::lane() != 0) return;
    losses[kBalanceLoss] = static_cast<float>(sums.balance);
    losses[kZLoss] = static_cast<float>(sums.squares / (*real_tokens > 0 ? *real_tokens : 1));
    *dropped = excess;
  }
};

/// The kernel of `route_backward`, whose declaration gives the formula and defines u. One pass
/// writes the terms that every expert has, and a second adds those of the routes.
struct RouteBackward {
  static constexpr int kThreads = kRoutingWarps * simt::kWarp;

  RoutingCall call;
  const float* d_weights;
  const float* d_losses;  // If null, `d_balance_loss` and `d_z_loss` are used.
  float d_balance_loss, d_z_loss;
  const int* real_tokens;  // Read only if the z-loss has a gradient.
  float* d_logits;
  ErrorFlag error_flag;

  TURNOUT_DEVICE void operator()() const {
    call.for_each_token([&](Index token) {
      float* out = d_logits + token * call.experts;
      for (int place = simt::lane(); place < call.top_k; place += simt::kWarp) {
        check(call.chosen[token * call.top_k + place]);
        check(call.selected[token * call.top_k + place]);
      }
      if (call.selected[token * call.top_k] >= 0) return differentiate(token, out);
      for (int e = simt::lane(); e < call.experts; e += simt::kWarp) out[e] = 0;
    });
  }

  TURNOUT_DEVICE bool exists(Index expert) const { return expert >= 0 && expert < call.experts; }

  TURNOUT_DEVICE void check(Index expert) const {
    if (expert != -1 && !exists(expert)) error_flag.raise(ErrorFlag::kExpert, expert);
  }

  TURNOUT_DEVICE void differentiate(Index token, float* out) const {
    const RowSoftmax clean = call.clean_softmax(token);
    const RoutingScores scores = call.scores_of(token, clean);
    const Index first = token * call.top_k;
    const Index* over = call.normalized_over(token);
    float share = 0;
    for (int place = simt::lane(); place < call.top_k; place += simt::kWarp) {
      if (exists(over[place])) share += scores[over[place]];
    }
    const float divisor = call.divisor_from(share);
    const auto u_of = [&](int place) {
      const Index expert = call.chosen[first + place];
      if (!exists(expert)) return 0.0F;
      return scores[expert] / divisor * call.options.scale * d_weights[first + place];
    };
    float along = 0;
    for (int place = simt::lane(); place < call.top_k; place += simt::kWarp) along += u_of(place);
    along = reduce_warp(along, Sum{});

    // Dividing by the routes' own sum takes Σu out of them, and leaves none for the softmax.
    const bool is_divided = call.options.normalize && divisor > call.options.least_divisor;
    write_every_expert(token, scores, clean, is_divided ? 0 : along, out);
    simt::sync_warp();
    for (int place = simt::lane(); place < call.top_k; place += simt::kWarp) {
      const Index expert = call.selected[first + place];
      if (!exists(expert)) continue;
      const float score = scores[expert];
      const float u =
          u_of(place) - (is_divided && exists(over[place]) ? score / divisor * along : 0);
      out[expert] += call.is_sigmoid() ? u * (1 - score) : u;
    }
  }

  TURNOUT_DEVICE void write_every_expert(Index token, const RoutingScores& scores,
                                         const RowSoftmax& clean, float along, float* out) const {
    const float d_balance = d_losses != nullptr ? d_losses[kBalanceLoss] : d_balance_loss;
    const float d_z = d_losses != nullptr ? d_losses[kZLoss] : d_z_loss;
    const float z_factor =
        d_z == 0 ? 0 : 2 * d_z * clean.log_sum_exp / static_cast<float>(*real_tokens);
    const float* aux_gradient = call.aux_gradient_of(token);
    const float* clean_logits = call.clean_logits + token * call.experts;
    const BalanceTerm balance = call.balance_term(token, scores);
    const float inverse_total = 1 / balance.total;
    for (int e = simt::lane(); e < call.experts; e += simt::kWarp) {
      const float score = scores[e];
      const float u = d_balance * (score * inverse_total) * (aux_gradient[e] - balance.mean);
      const float gradient = call.is_sigmoid() ? u * (1 - score) : u - score * along;
      out[e] = d_z == 0 ? gradient : gradient + z_factor * clean(clean_logits[e]);
    }
  }
};

}  // namespace turnout::cuda
