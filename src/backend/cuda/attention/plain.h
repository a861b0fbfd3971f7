#pragma once

#include "backend/cuda/attention/schedule.h"
#include "backend/cuda/reduce.h"

// The fallback attention kernels, in f32 arithmetic, for any type, width and alignment. A block
// owns 32 rows of a result and 128 of their columns, which the grid's z chooses. It loops over the
// keys (or, for dK and dV, the queries) 32 at a time.

namespace turnout::cuda::flash {

struct PlainTile {
  static constexpr int kRows = 32, kColumns = 128, kLanesPerRow = 4;
  static constexpr int kThreads = kRows * kLanesPerRow;
  static constexpr int kScores = kRows / kLanesPerRow;
  static constexpr int kQuad = 4, kQuads = kColumns / kLanesPerRow / kQuad;

  struct alignas(kPackBytes) Quad {
    float at[kQuad];
  };
  /// One quad of padding puts neighbouring rows in different banks.
  using Staged = Quad[kRows][kColumns / kQuad + 1];

  struct Shared {
    Staged own, other;
    float weights[kRows][kRows + 1];
  };

  /// The scores of this thread's row against the step's rows `other_row(i)`.
  struct Scores {
    float at[kScores];
  };

  /// The accumulators of this thread's row, for the quads of columns `quad(i)`.
  struct Sums {
    Quad at[kQuads];

    TURNOUT_DEVICE void scale(float factor) {
      TURNOUT_UNROLL
      for (int i = 0; i < kQuads * kQuad; ++i) at[i / kQuad].at[i % kQuad] *= factor;
    }
  };

  static TURNOUT_DEVICE int row() { return simt::thread() / kLanesPerRow; }
  static TURNOUT_DEVICE int other_row(int i) {
    return i * kLanesPerRow + simt::thread() % kLanesPerRow;
  }
  static TURNOUT_DEVICE int quad(int i) { return other_row(i); }
  static TURNOUT_DEVICE int first_column() { return simt::block_z() * kColumns; }
  static TURNOUT_DEVICE int columns_from(const Rows& rows, int column) {
    return lesser(static_cast<int>(rows.width) - column, kColumns);
  }

  /// Copies a tile to shared memory. Rows past the span become zeros.
  static TURNOUT_DEVICE void stage(Staged& to, const Rows& from, Span span, int column) {
    for (int at = quad(0) * kPackElements; at < columns_from(from, column);
         at += kLanesPerRow * kPackElements) {
      const Pack pack = row() < span.size() ? from.load(span.first + row(), column + at) : Pack{};
      to[row()][at / kQuad] = {{pack[0], pack[1], pack[2], pack[3]}};
      to[row()][at / kQuad + 1] = {{pack[4], pack[5], pack[6], pack[7]}};
    }
  }

  /// Returns this thread's part of own · otherᵀ.
  static TURNOUT_DEVICE Scores multiply(Shared& shared, const Rows& own, Span own_span,
                                        const Rows& other, Span other_span) {
    Scores scores{};
    for (int column = 0; column < own.width; column += kColumns) {
      stage(shared.own, own, own_span, column);
      stage(shared.other, other, other_span, column);
      simt::sync_block();
      const int columns = row() < own_span.size() ? columns_from(own, column) : 0;
      for (int at = 0; at * kQuad < columns; ++at) {
        const Quad a = shared.own[row()][at];
        TURNOUT_UNROLL
        for (int i = 0; i < kScores; ++i) {
          const Quad b = shared.other[other_row(i)][at];
          scores.at[i] +=
              a.at[0] * b.at[0] + a.at[1] * b.at[1] + a.at[2] * b.at[2] + a.at[3] * b.at[3];
        }
      }
      simt::sync_block();
    }
    return scores;
  }

  /// sums += weights · other, over the rows of the step that this thread's row has `seen`.
  static TURNOUT_DEVICE void accumulate(Shared& shared, Sums& sums, const Scores& weights,
                                        const Rows& other, Span step, Span seen) {
    TURNOUT_UNROLL
    for (int i = 0; i < kScores; ++i) shared.weights[row()][other_row(i)] = weights.at[i];
    stage(shared.other, other, step, first_column());
    simt::sync_block();
    const int columns = columns_from(other, first_column());
    const Span both = step.within(seen);
    for (int at = both.first - step.first; at < both.end - step.first; ++at) {
      const float weight = shared.weights[row()][at];
      TURNOUT_UNROLL
      for (int i = 0; i < kQuads; ++i) {
        if (quad(i) * kQuad >= columns) continue;
        const Quad b = shared.other[at][quad(i)];
        TURNOUT_UNROLL
        for (int j = 0; j < kQuad; ++j) sums.at[i].at[j] += weight * b.at[j];
      }
    }
    simt::sync_block();
  }

  static TURNOUT_DEVICE void store(const Sums& sums, const Rows& to, Span span) {
    if (row() >= span.size()) return;
    TURNOUT_UNROLL
    for (int i = 0; i < kQuads * kQuad; ++i) {
      const int column = first_column() + quad(i / kQuad) * kQuad + i % kQuad;
      if (column < to.width) to.set(span.first + row(), column, sums.at[i / kQuad].at[i % kQuad]);
    }
  }
};

/// The online softmax: each query keeps its largest score so far, and sums that are relative to it.
struct PlainForward : PlainTile {
  Problem problem;
  Schedule schedule;

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const Task task = schedule.query_task<kRows>();
    if (task.length == 0) return;
    const int query = task.rows.first + row(), key_head = task.head / problem.group;
    const Span keys = problem.mask.keys_of(task.rows);
    const Span seen = query < task.length ? problem.mask.keys_of({query, query + 1}) : Span{};
    Sums sums{};
    float largest = kLowestScore, total = 0;
    for (int key = keys.first; key < keys.end; key += kRows) {
      const Span step = keys.part(key, kRows);
      Scores scores = multiply(shared, problem.queries.of(task.head, task.start), task.rows,
                               problem.keys.of(key_head, task.start), step);
      float shift = largest;
      TURNOUT_UNROLL
      for (int i = 0; i < kScores; ++i) {
        const bool is_shown = problem.mask.shows(query, key + other_row(i));
        scores.at[i] = is_shown ? scores.at[i] * problem.scale : -INFINITY;
        shift = fmaxf(shift, scores.at[i]);
      }
      shift = reduce_warp<kLanesPerRow>(shift, Maximum{});
      const float shrink = expf(largest - shift);
      largest = shift;
      total *= shrink;
      sums.scale(shrink);
      TURNOUT_UNROLL
      for (float& score : scores.at) {
        score = expf(score - shift);
        total += score;
      }
      accumulate(shared, sums, scores, problem.values.of(key_head, task.start), step, seen);
    }
    total = reduce_warp<kLanesPerRow>(total, Sum{});
    sums.scale(1 / total);
    store(sums, problem.out.of(task.head, task.start), task.rows);
    if (query < task.length && other_row(0) == 0 && first_column() == 0) {
      problem.log_sum_exp.of(task.head, task.start)[query] = largest + logf(total);
    }
  }
};

struct PlainQueryGradient : PlainTile {
  Problem problem;
  Gradients gradients;
  Schedule schedule;

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const Task task = schedule.query_task<kRows>();
    if (task.length == 0) return;
    const int query = task.rows.first + row(), key_head = task.head / problem.group;
    const bool is_present = query < task.length;
    const Span keys = problem.mask.keys_of(task.rows);
    const Span seen = is_present ? problem.mask.keys_of({query, query + 1}) : Span{};
    const float shift = is_present ? problem.log_sum_exp.of(task.head, task.start)[query] : 0;
    const float delta = is_present ? gradients.delta.of(task.head, task.start)[query] : 0;
    const Rows key_rows = problem.keys.of(key_head, task.start);
    Sums sums{};
    for (int key = keys.first; key < keys.end; key += kRows) {
      const Span step = keys.part(key, kRows);
      Scores weights =
          multiply(shared, problem.queries.of(task.head, task.start), task.rows, key_rows, step);
      const Scores slopes = multiply(shared, gradients.d_out.of(task.head, task.start), task.rows,
                                     problem.values.of(key_head, task.start), step);
      TURNOUT_UNROLL
      for (int i = 0; i < kScores; ++i) {
        weights.at[i] = expf(weights.at[i] * problem.scale - shift) * (slopes.at[i] - delta);
      }
      accumulate(shared, sums, weights, key_rows, step, seen);
    }
    sums.scale(problem.scale);
    store(sums, gradients.d_queries.of(task.head, task.start), task.rows);
  }
};

/// Computes dK if `kOfKeys`, and otherwise dV. A task's head is a KV head, and it sums over that
/// head's query heads in order.
template <bool kOfKeys>
struct PlainKeyValueGradient : PlainTile {
  Problem problem;
  Gradients gradients;
  Schedule schedule;

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const Task task = schedule.key_task<kRows>();
    if (task.length == 0) return;
    const Span queries = problem.mask.queries_of(task.rows, task.length);
    Sums sums{};
    for (int head = task.head * problem.group; head < (task.head + 1) * problem.group; ++head) {
      for (int query = queries.first; query < queries.end; query += kRows) {
        add_step(shared, sums, task, head, queries.part(query, kRows));
      }
    }
    if (kOfKeys) sums.scale(problem.scale);
    const Heads& result = kOfKeys ? gradients.d_keys : gradients.d_values;
    store(sums, result.of(task.head, task.start), task.rows);
  }

  TURNOUT_DEVICE void add_step(Shared& shared, Sums& sums, const Task& task, int head,
                               Span step) const {
    const Rows queries = problem.queries.of(head, task.start);
    const Rows d_out = gradients.d_out.of(head, task.start);
    Scores weights =
        multiply(shared, problem.keys.of(task.head, task.start), task.rows, queries, step);
    const Scores slopes =
        kOfKeys ? multiply(shared, problem.values.of(task.head, task.start), task.rows, d_out, step)
                : Scores{};
    TURNOUT_UNROLL
    for (int i = 0; i < kScores; ++i) {
      const int query = step.first + other_row(i);
      if (query >= step.end) continue;
      weights.at[i] =
          expf(weights.at[i] * problem.scale - problem.log_sum_exp.of(head, task.start)[query]);
      if (kOfKeys) weights.at[i] *= slopes.at[i] - gradients.delta.of(head, task.start)[query];
    }
    const int key = task.rows.first + row();
    accumulate(shared, sums, weights, kOfKeys ? queries : d_out, step,
               problem.mask.queries_of({key, key + 1}, task.length));
  }
};

}  // namespace turnout::cuda::flash
