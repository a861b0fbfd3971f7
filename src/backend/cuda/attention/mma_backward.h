#pragma once

#include "backend/cuda/attention/mma_tiles.h"
#include "backend/cuda/attention/schedule.h"

// The backward pass on tensor cores. dQ sums over keys, and dK and dV over queries, so each has a
// kernel that recomputes P and dS. That takes seven GEMMs where FlashAttention-2's atomics take
// five, and gives the same bits every time.

namespace turnout::cuda::flash {

/// Computes dQ. Keys and values double-buffer each other: one is copied while the other is
/// multiplied.
template <class Shape>
struct MmaQueryGradient {
  static constexpr int kThreads = kMmaThreads, kBlocksPerSm = 2;
  static constexpr int kWarpRows = Shape::kQueryGradient.warp_rows;
  static constexpr int kStep = Shape::kQueryGradient.step, kRows = kMmaWarps * kWarpRows;

  using Scores = WarpSums<kWarpRows, kStep>;
  using Sums = WarpSums<kWarpRows, Shape::kHeadDim>;

  struct Shared {
    SharedTile<kRows, Shape::kHeadDim> queries;
    SharedTile<kRows, Shape::kValueDim> d_out;
    SharedTile<kStep, Shape::kHeadDim> keys;
    SharedTile<kStep, Shape::kValueDim> values;
  };

  Problem problem;
  Gradients gradients;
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
    shared.d_out.copy_async({gradients.d_out, task.head, task.first_token()}, task.rows.size());
    shared.values.copy_async(value_source, keys.size());
    simt::commit_copies();
    float shifts[Scores::kSlots], deltas[Scores::kSlots];
    TURNOUT_UNROLL
    for (int slot = 0; slot < Scores::kSlots; ++slot) {
      const int token =
          task.start + lesser(task.rows.first + row + Scores::row(slot), task.length - 1);
      shifts[slot] = *problem.log_sum_exp.of(task.head, token) * kLog2E;
      deltas[slot] = *gradients.delta.of(task.head, token);
    }

    Sums sums{};
    const float factor = problem.scale * kLog2E;
    Mask mask = problem.mask.from(query, keys.first);
    for (int left = keys.size(); left > 0; left -= kStep, mask = mask.from(0, kStep)) {
      const bool is_seen = mask.shows_any(kWarpRows, kStep);
      finish_copies();
      shared.keys.copy_async(key_source, left);
      simt::commit_copies();
      key_source.advance(kStep);
      Scores slopes{};
      if (is_seen) add_scores(slopes, shared.d_out, row, shared.values);

      finish_copies();
      if (left > kStep) {
        value_source.advance(kStep);
        shared.values.copy_async(value_source, left - kStep);
        simt::commit_copies();
      }
      if (!is_seen) continue;
      Scores scores{};
      add_scores(scores, shared.queries, row, shared.keys);
      Scores::for_each([&](int slot, int i) {
        slopes.at(slot, i) = simt::fast_exp2(scores.at(slot, i) * factor - shifts[slot]) *
                             (slopes.at(slot, i) - deltas[slot]);
      });
      slopes.hide(mask, 0);
      add_weighted(sums, WarpWeights(slopes), shared.keys);
    }
    finish(shared, sums);
  }

  /// Writes dQ. It looks the task up again, so that the main loop need not keep it in registers.
  TURNOUT_DEVICE void finish(Shared& shared, Sums& sums) const {
    const Task task = schedule.query_task<kRows>();
    const int row = uniform(simt::warp()) * kWarpRows;
    const Span own = task.part(row, kWarpRows);
    if (own.is_empty()) return;
    sums.scale(problem.scale);
    shared.queries.store(sums, row, gradients.d_queries.of(task.head, task.start), own);
  }
};

/// Computes dK and dV. Scores have a row for each key, so that Pᵀ and dSᵀ are left operands as they
/// stand. A task's head indexes the results, and sums over `heads_per_block` query heads.
template <class Shape>
struct MmaKeyValueGradient {
  static constexpr int kThreads = kMmaThreads, kBlocksPerSm = 2;
  static constexpr int kWarpRows = Shape::kKeyGradient.warp_rows;
  static constexpr int kStep = Shape::kKeyGradient.step, kRows = kMmaWarps * kWarpRows;
  static constexpr int kSlices = Shape::kKeyGradientSlices;
  static constexpr int kKeyColumns = Shape::kHeadDim / kSlices;
  static constexpr int kValueColumns = Shape::kValueDim / kSlices;
  static_assert(2 * kStep <= kThreads);

  using Scores = WarpSums<kWarpRows, kStep>;

  struct Stage {
    SharedTile<kStep, Shape::kHeadDim> queries;
    SharedTile<kStep, Shape::kValueDim> d_out;
    float statistics[2 * kStep];  // Each query's log_sum_exp in units of log 2, then each delta.
  };

  struct Shared {
    SharedTile<kRows, Shape::kHeadDim> keys;
    SharedTile<kRows, Shape::kValueDim> values;
    Stage stages[2];
  };

  struct Sums {
    WarpSums<kWarpRows, kKeyColumns> keys;
    WarpSums<kWarpRows, kValueColumns> values;
  };

  Problem problem;
  Gradients gradients;
  int heads_per_block;
  Schedule schedule;

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const Task task = schedule.key_task<kRows>();
    if (task.length == 0) return;
    const int first_head = task.head * heads_per_block, row = uniform(simt::warp()) * kWarpRows;
    const Span queries = problem.mask.queries_of(task.rows, task.length);
    const int key = row < task.rows.size() ? task.rows.first + row : kNowhere;
    shared.keys.copy_async({problem.keys, first_head / problem.group, task.first_token()},
                           task.rows.size());
    shared.values.copy_async({problem.values, first_head / problem.group, task.first_token()},
                             task.rows.size());

    // The loop runs from the last queries back, so that a document's blocks read the same queries
    // at the same time, which L2 then serves.
    int query = queries.first + (queries.size() - 1) / kStep * kStep, head = first_head;
    float statistic = fetch(shared.stages[0], head, task.start, {query, queries.end});
    Sums sums{};
    for (int buffer = 0; query >= queries.first; buffer ^= 1) {
      const Mask mask = problem.mask.from(query, key);
      if (simt::thread() < 2 * kStep) {
        shared.stages[buffer].statistics[simt::thread()] =
            simt::thread() < kStep ? statistic * kLog2E : statistic;
      }
      finish_copies();
      if (++head == first_head + heads_per_block) {
        head = first_head;
        query -= kStep;
      }
      if (query >= queries.first) {
        statistic = fetch(shared.stages[buffer ^ 1], head, task.start, {query, queries.end});
      }
      if (mask.shows_any(kStep, kWarpRows))
        add_step(sums, shared, shared.stages[buffer], row, mask);
    }
    finish(shared, sums);
  }

  TURNOUT_DEVICE void finish(Shared& shared, Sums& sums) const {
    const Task task = schedule.key_task<kRows>();
    const int row = uniform(simt::warp()) * kWarpRows;
    const Span own = task.part(row, kWarpRows);
    if (own.is_empty()) return;
    sums.keys.scale(problem.scale);
    shared.keys.store(sums.keys, row, slice_of(gradients.d_keys, task, kKeyColumns), own);
    shared.values.store(sums.values, row, slice_of(gradients.d_values, task, kValueColumns), own);
  }

  static TURNOUT_DEVICE int slice() { return kSlices == 1 ? 0 : simt::block_z(); }

  static TURNOUT_DEVICE Rows slice_of(const Heads& heads, const Task& task, int columns) {
    Rows rows = heads.of(task.head, task.start);
    rows.data = rows.address(0, slice() * columns);
    rows.width -= slice() * columns;
    return rows;
  }

  /// Starts a stage's copies, and returns this thread's entry of its statistics, which are not
  /// aligned for cp.async. Queries past the span are all zeros, so they add nothing unmasked.
  TURNOUT_DEVICE float fetch(Stage& stage, int head, int start, Span span) const {
    stage.queries.copy_async({problem.queries, head, start + span.first}, span.size());
    stage.d_out.copy_async({gradients.d_out, head, start + span.first}, span.size());
    simt::commit_copies();
    const int query = span.first + simt::thread() % kStep;
    if (simt::thread() >= 2 * kStep || query >= span.end) return 0;
    const PerQuery source{simt::thread() < kStep ? problem.log_sum_exp.data : gradients.delta.data,
                          gradients.delta.tokens};
    return *source.of(head, start + query);
  }

  TURNOUT_DEVICE void add_step(Sums& sums, const Shared& shared, const Stage& stage, int row,
                               Mask mask) const {
    const float factor = problem.scale * kLog2E;
    Scores scores{}, slopes{};
    add_scores(scores, shared.keys, row, stage.queries);
    add_scores(slopes, shared.values, row, stage.d_out);
    Scores::for_each([&](int slot, int i) {
      const float* statistics = stage.statistics + Scores::column(i);
      scores.at(slot, i) = simt::fast_exp2(scores.at(slot, i) * factor - statistics[0]);
      slopes.at(slot, i) = scores.at(slot, i) * (slopes.at(slot, i) - statistics[kStep]);
    });
    if (!mask.shows_all(kStep, kWarpRows)) {
      Scores::for_each([&](int slot, int i) {
        if (mask.shows(Scores::column(i), Scores::row(slot))) return;
        scores.at(slot, i) = slopes.at(slot, i) = 0;
      });
    }
    const WarpWeights probabilities(scores), d_scores(slopes);
    add_weighted(sums.values, probabilities, stage.d_out, slice() * kValueColumns / kPanelColumns);
    add_weighted(sums.keys, d_scores, stage.queries, slice() * kKeyColumns / kPanelColumns);
  }
};

/// Where a group of query heads was split among blocks, adds their partial sums in order. Each
/// index takes one pack, and there are fewer than 2^31 packs.
struct AddShares {
  Heads shares, result;  // [tokens, heads · splits, width] and [tokens, heads, width]
  int heads, splits;

  TURNOUT_DEVICE void operator()(Index index) const {
    const int i = static_cast<int>(index);
    const int packs = static_cast<int>(result.first.width) / kPackElements;
    const int column = i % packs * kPackElements, head = i / packs % heads;
    const int token = i / packs / heads;
    Pack sum{};
    for (int split = 0; split < splits; ++split) {
      const Pack share = shares.of(head * splits + split, token).load(0, column);
      TURNOUT_UNROLL
      for (int j = 0; j < kPackElements; ++j) sum[j] += share[j];
    }
    result.of(head, token).store(0, column, sum);
  }
};

}  // namespace turnout::cuda::flash
