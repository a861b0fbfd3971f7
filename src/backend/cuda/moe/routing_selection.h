#pragma once

#include <array>
#include <climits>

#include "backend/cuda/moe/routing_scores.h"

namespace turnout::cuda {

/// A key and its position as one number: larger for a larger key, then for an earlier position.
TURNOUT_DEVICE std::uint64_t standing_of(float key, int position) {
  const std::uint32_t bits = simt::bits_of(key == 0 ? 0 : key);
  const std::uint32_t ordered = (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
  return std::uint64_t{ordered} << 32 | ~static_cast<std::uint32_t>(position);
}

struct LargerKey {
  template <class T>
  TURNOUT_DEVICE T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

/// The position in [first, end) of the best key that ranks below `last` at `last_at`. NaN has no
/// rank, and there must be such a key.
TURNOUT_DEVICE int next_best(const float* keys, int first, int end, float last, int last_at) {
  float best = NAN;
  int best_at = -1;
  for (int i = first + simt::lane(); i < end; i += simt::kWarp) {
    const float key = keys[i];
    const bool is_left = key < last || (key == last && i > last_at);
    if (is_left && !(key <= best)) {
      best = key;
      best_at = i;
    }
  }
  const std::uint64_t own = best_at < 0 ? 0 : standing_of(best, best_at);
  return static_cast<int>(~static_cast<std::uint32_t>(reduce_warp(own, LargerKey{})));
}

/// Calls `take(place, position)` on every lane for the `wanted` best of `count` keys, in order.
/// Ties go to the earlier key. As in the CPU's insertion sort, a NaN among the first `wanted` keeps
/// its place and no key passes it, and a later one is left out; so the positions are distinct.
template <class Take>
TURNOUT_DEVICE void select_best_keys(const float* keys, int count, int wanted, const Take& take) {
  for (int first = 0, end = 0; first < wanted; first = ++end) {
    while (end < wanted && !std::isnan(keys[end])) ++end;
    float last = INFINITY;
    for (int place = first, at = -1; place < end; ++place) {
      at = next_best(keys, first, end < wanted ? end : count, last, at);
      last = keys[at];
      take(place, at);
    }
    if (end < wanted) take(end, end);
  }
}

/// Picks each token's experts, and leaves their scores in `weights`.
struct SelectRoutes {
  static constexpr int kThreads = kRoutingWarps * simt::kWarp;

  /// Counters that later kernels add to. This kernel clears them, which saves their memsets.
  struct Counters {
    int* data;
    Index count;
  };

  /// A row for each warp of the grid, where the options need it.
  struct Scratch {
    float* biased_keys;     // [experts]
    float* candidate_keys;  // [experts]: those of the best groups, side by side
    float* group_scores;    // [groups]
    int* best_groups;       // [2, groups]: best first, and then in order
  };

  /// The experts that a token may take: all of them, or those of some groups.
  struct Candidates {
    const float* keys;
    int count;
    const int* groups = nullptr;
    int group_size = 0;

    TURNOUT_DEVICE int expert(int position) const {
      if (groups == nullptr) return position;
      return groups[position / group_size] * group_size + position % group_size;
    }
  };

  RoutingCall call;
  const Index* mask;
  const float* bias;
  const CounterRng* sampling;  // Null without Gumbel noise.
  Scratch scratch;
  std::array<Counters, 3> counters;
  float* weights;
  Index* plain;  // [tokens, top_k]: the best logits, for the balance loss. Optional.
  /// [tokens]: the scores' softmax, but with the log-sum-exp of the logits before noise
  RowSoftmax* softmaxes;

  TURNOUT_DEVICE void operator()() const {
    const Index threads = Index{simt::blocks_x()} * kThreads;
    for (const Counters& each : counters) {
      const Index first = Index{simt::block_x()} * kThreads + simt::thread();
      for (Index i = first; i < each.count; i += threads) each.data[i] = 0;
    }
    call.for_each_token(
        [&](Index token) { mask != nullptr&& mask[token] == 0 ? leave_out(token) : route(token); });
  }

  TURNOUT_DEVICE void leave_out(Index token) const {
    for (int place = simt::lane(); place < call.top_k; place += simt::kWarp) {
      const Index at = token * call.top_k + place;
      call.chosen[at] = call.selected[at] = -1;
      weights[at] = 0;
      if (plain != nullptr) plain[at] = -1;
    }
  }

  TURNOUT_DEVICE void route(Index token) const {
    const RowSoftmax clean = call.clean_softmax(token);
    const RoutingScores scores = call.scores_of(token, clean);
    if (simt::lane() == 0) {
      softmaxes[token] = {scores.softmax.largest, scores.softmax.inverse_sum, clean.log_sum_exp};
    }
    const Index first = token * call.top_k;
    if (plain != nullptr) select({scores.logits, call.experts}, plain + first);
    if (call.options.force == RoutingOptions::Force::none) {
      const Candidates candidates = list_candidates(scores);
      select(candidates, call.selected + first);
      sample(token, scores, candidates, call.selected + first);
    } else {
      force(token, call.selected + first);
    }
    // This barrier also keeps the next token from the scratch until every lane has done with it.
    simt::sync_warp();
    for (int place = simt::lane(); place < call.top_k; place += simt::kWarp) {
      const Index expert = call.selected[first + place];
      call.chosen[first + place] = expert;
      weights[first + place] = scores[expert];
    }
  }

  TURNOUT_DEVICE void select(const Candidates& candidates, Index* experts) const {
    select_best_keys(candidates.keys, candidates.count, call.top_k, [&](int place, int position) {
      if (simt::lane() == 0) experts[place] = candidates.expert(position);
    });
  }

  TURNOUT_DEVICE void force(Index token, Index* selected) const {
    const bool spreads = call.options.force == RoutingOptions::Force::balance;
    const Index first = spreads ? (call.first_token + token) * call.top_k : 0;
    for (int place = simt::lane(); place < call.top_k; place += simt::kWarp) {
      selected[place] = (first + place) % call.experts;
    }
  }

  TURNOUT_DEVICE Candidates list_candidates(const RoutingScores& scores) const {
    // Logits are in the order of the scores, and differ even where those round to 0 or 1.
    const float* keys = scores.logits;
    const Index row = RoutingCall::warp_in_grid() * call.experts;
    if (bias != nullptr) {
      float* biased = scratch.biased_keys + row;
      for (int e = simt::lane(); e < call.experts; e += simt::kWarp) {
        biased[e] = scores[e] + bias[e];
      }
      simt::sync_warp();
      keys = biased;
    }
    if (call.options.top_groups == call.options.groups) return {keys, call.experts};

    float* gathered = scratch.candidate_keys + row;
    const bool groups_use_keys = call.options.groups_score_logits || bias != nullptr;
    if (!groups_use_keys) {
      for (int e = simt::lane(); e < call.experts; e += simt::kWarp) gathered[e] = scores[e];
      simt::sync_warp();
    }
    const int size = call.experts / static_cast<int>(call.options.groups);
    const Candidates candidates{gathered, static_cast<int>(call.options.top_groups) * size,
                                find_best_groups(groups_use_keys ? keys : gathered, size), size};
    for (int i = simt::lane(); i < candidates.count; i += simt::kWarp) {
      gathered[i] = keys[candidates.expert(i)];
    }
    simt::sync_warp();
    return candidates;
  }

  /// Lists the best groups in rising order, so that ties between their experts go to the lower.
  TURNOUT_DEVICE const int* find_best_groups(const float* keys, int size) const {
    const auto groups = static_cast<int>(call.options.groups);
    const auto wanted = static_cast<int>(call.options.top_groups);
    float* group_scores = scratch.group_scores + RoutingCall::warp_in_grid() * groups;
    int* best = scratch.best_groups + RoutingCall::warp_in_grid() * 2 * groups;
    for (int group = 0; group < groups; ++group) {
      const float* own = keys + group * size;
      float sum = 0;
      select_best_keys(own, size, static_cast<int>(call.options.group_best),
                       [&](int /*place*/, int position) { sum += own[position]; });
      if (simt::lane() == 0) group_scores[group] = sum;
    }
    simt::sync_warp();
    select_best_keys(group_scores, groups, wanted, [&](int place, int group) {
      if (simt::lane() == 0) best[place] = group;
    });
    simt::sync_warp();
    int* sorted = best + groups;
    for (int i = simt::lane(); i < wanted; i += simt::kWarp) {
      int lower = 0;
      for (int other = 0; other < wanted; ++other) lower += best[other] < best[i] ? 1 : 0;
      sorted[lower] = best[i];
    }
    simt::sync_warp();
    return sorted;
  }

  /// Draws the first or second expert in proportion to its score. The others keep their order.
  TURNOUT_DEVICE void sample(Index token, const RoutingScores& scores, const Candidates& candidates,
                             Index* selected) const {
    if (sampling == nullptr) return;
    const bool is_second = call.options.noise == RoutingOptions::Noise::gumbel_second;
    simt::sync_warp();
    const Index taken = is_second ? selected[0] : -1;
    double largest = 0;
    int own = 0;
    for (int i = simt::lane(); i < candidates.count; i += simt::kWarp) {
      const int expert = candidates.expert(i);
      // Gumbel-max sampling: the key is exp(log(score) + Gumbel noise).
      const double uniform = sampling->uniform((call.first_token + token) * call.experts + expert);
      const double key = scores[expert] / -std::log(uniform);
      if (expert != taken && key > largest) {
        largest = key;
        own = expert;
      }
    }
    const double overall = reduce_warp(largest, LargerKey{});
    const int winner = -reduce_warp(largest == overall ? -own : INT_MIN, LargerKey{});
    if (overall == 0 || simt::lane() != 0) return;
    Index moved = winner;
    for (int place = is_second ? 1 : 0; place < call.top_k; ++place) {
      moved = std::exchange(selected[place], moved);
      if (moved == winner) break;
    }
  }
};

}  // namespace turnout::cuda
