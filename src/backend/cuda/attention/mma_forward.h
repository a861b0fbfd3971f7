#pragma once

#include "backend/cuda/attention/mma_tiles.h"
#include "backend/cuda/attention/schedule.h"
#include "backend/cuda/reduce.h"

// The forward pass of FlashAttention-2 (Dao, 2023), on tensor cores with mma.sync.

namespace turnout::cuda::flash {

/// Each query's weights are 2^(score - shift). Four lanes each hold a partial sum of them.
template <int kRows>
struct OnlineSoftmax {
  static constexpr int kSlots = kRows / 8;
  /// A shift rises to the largest score only when a weight would pass 2^8. Any shift gives the same
  /// quotient, and this spares most steps the rescaling of their sums.
  static constexpr float kHeadroom = 8;

  float shifts[kSlots], totals[kSlots];

  TURNOUT_DEVICE OnlineSoftmax() {
    TURNOUT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      shifts[slot] = kLowestScore;
      totals[slot] = 0;
    }
  }

  /// Replaces each entry x of Q Kᵀ by 2^(factor · x - shift), and rescales `sums` if a shift rises.
  template <class Scores, class Sums>
  TURNOUT_DEVICE void add(Scores& scores, float factor, Sums& sums) {
    float tops[kSlots];
    bool rises = false;
    TURNOUT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      float top = scores.at(slot, 0);
      TURNOUT_UNROLL
      for (int i = 1; i < Scores::kPerSlot; ++i) top = fmaxf(top, scores.at(slot, i));
      tops[slot] = top * factor;
      rises |= tops[slot] > shifts[slot] + kHeadroom;
    }
    if (simt::ballot(rises) != 0) raise_shifts(tops, sums);
    Scores::for_each([&](int slot, int i) {
      scores.at(slot, i) = simt::fast_exp2(scores.at(slot, i) * factor - shifts[slot]);
      totals[slot] += scores.at(slot, i);
    });
  }

  template <class Sums>
  TURNOUT_DEVICE void raise_shifts(const float (&tops)[kSlots], Sums& sums) {
    TURNOUT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const float top = reduce_warp<4>(tops[slot], Maximum{});
      const float shift = top > shifts[slot] + kHeadroom ? top : shifts[slot];
      const float shrink = simt::fast_exp2(shifts[slot] - shift);
      shifts[slot] = shift;
      totals[slot] *= shrink;
      TURNOUT_UNROLL
      for (int i = 0; i < Sums::kPerSlot; ++i) sums.at(slot, i) *= shrink;
    }
  }

  /// Divides the sums by the totals, and writes the first `count` queries' log_sum_exp.
  template <class Sums>
  TURNOUT_DEVICE void finish(Sums& sums, float* log_sum_exp, int count) const {
    TURNOUT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const float total = reduce_warp<4>(totals[slot], Sum{}), inverse = 1 / total;
      TURNOUT_UNROLL
      for (int i = 0; i < Sums::kPerSlot; ++i) sums.at(slot, i) *= inverse;
      if (Sums::column(0) == 0 && Sums::row(slot) < count) {
        log_sum_exp[Sums::row(slot)] = shifts[slot] * kLn2 + logf(total);
      }
    }
  }
};

/// Keys and values double-buffer each other: one is copied while the other is multiplied.
template <class Shape>
struct MmaForward {
  static constexpr int kThreads = kMmaThreads, kBlocksPerSm = 2;
  static constexpr int kWarpRows = Shape::kForward.warp_rows, kStep = Shape::kForward.step;
  static constexpr int kRows = kMmaWarps * kWarpRows;

  using Sums = WarpSums<kWarpRows, Shape::kValueDim>;

  struct Shared {
    SharedTile<kRows, Shape::kHeadDim> queries;
    SharedTile<kStep, Shape::kHeadDim> keys;
    SharedTile<kStep, Shape::kValueDim> values;
  };

  Problem problem;
  Schedule schedule;

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const Task task = schedule.query_task<kRows>();
    if (task.length == 0) return;
    const int key_head = task.head / problem.group, row = uniform(simt::warp()) * kWarpRows;
    const Span keys = problem.mask.keys_of(task.rows);
    const int query = row < task.rows.size() ? task.rows.first + row : -kNowhere;
    TileSource key_source(problem.keys, key_head, task.start + keys.first);
    TileSource value_source(problem.values, key_head, task.start + keys.first);
    shared.queries.copy_async({problem.queries, task.head, task.first_token()}, task.rows.size());
    shared.keys.copy_async(key_source, keys.size());
    simt::commit_copies();

    Sums sums{};
    OnlineSoftmax<kWarpRows> softmax;
    Mask mask = problem.mask.from(query, keys.first);
    for (int left = keys.size(); left > 0; left -= kStep, mask = mask.from(0, kStep)) {
      const bool is_seen = mask.shows_any(kWarpRows, kStep);
      finish_copies();
      shared.values.copy_async(value_source, left);
      simt::commit_copies();
      value_source.advance(kStep);
      WarpSums<kWarpRows, kStep> scores{};
      if (is_seen) add_scores(scores, shared.queries, row, shared.keys);

      finish_copies();
      if (left > kStep) {
        key_source.advance(kStep);
        shared.keys.copy_async(key_source, left - kStep);
        simt::commit_copies();
      }
      if (!is_seen) continue;
      scores.hide(mask, -INFINITY);
      softmax.add(scores, problem.scale * kLog2E, sums);
      add_weighted(sums, WarpWeights(scores), shared.values);
    }
    finish(shared, sums, softmax);
  }

  /// Writes the output. It looks the task up again, so that the main loop need not keep it in
  /// registers.
  TURNOUT_DEVICE void finish(Shared& shared, Sums& sums,
                             const OnlineSoftmax<kWarpRows>& softmax) const {
    const Task task = schedule.query_task<kRows>();
    const int row = uniform(simt::warp()) * kWarpRows;
    const Span own = task.part(row, kWarpRows);
    if (own.is_empty()) return;
    softmax.finish(sums, problem.log_sum_exp.of(task.head, task.start + own.first), own.size());
    shared.queries.store(sums, row, problem.out.of(task.head, task.start), own);
  }
};

}  // namespace turnout::cuda::flash
