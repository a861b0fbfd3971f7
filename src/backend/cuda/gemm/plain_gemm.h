#pragma once

#include "backend/cuda/views.h"

// The fallback GEMM, which needs no library and no tensor cores, and takes any types, strides and
// widths.

namespace turnout::cuda {

/// Indexed by (group, outer, k), with strides in elements.
struct PlainOperand {
  const void* data;
  Index group_stride, outer_stride, k_stride;
  bool is_bf16;
};

/// out [m, n] = factor · a [m, k] · b [n, k]ᵀ, with each sum in order of k. A block takes a tile,
/// and a thread 4 rows by 8 columns of it.
struct PlainGemm {
  static constexpr int kThreads = 128, kBlocksPerSm = 4;
  static constexpr int kTile = 64, kDepth = 16, kOwnRows = 4;
  static constexpr int kFetched = kTile * kDepth / kThreads;

  /// The axis that the groups divide. With m, each group has its own `b`. With k, each has its own
  /// `out`, and the grid's y is the group.
  enum class Cut : std::uint8_t { m, k };

  struct alignas(kPackBytes) Quad {
    float at[4];
  };
  /// The extra quad spreads a column over the banks.
  using Panel = Quad[kDepth][kTile / 4 + 1];
  struct Shared {
    Panel a, b;
  };

  PlainOperand a, b;
  Rows out;
  Index out_group_bytes = 0;
  Index m, k;
  Cut cut = Cut::k;
  /// Validated offsets. If null, split-K cuts k into parts of `run`.
  const Index* offsets = nullptr;
  Index groups = 1, run = 0;
  float factor;
  bool accumulates;

  /// A group's tiles of rows are numbered from here, which leaves room for a partial one.
  static constexpr Index first_tile(Index group, Index first_row) {
    return first_row / kTile + group;
  }

  struct Span {
    Index first, end;
  };
  struct Task {
    Index group;
    Span rows, columns, depth;
  };

  TURNOUT_DEVICE Task find_task() const {
    const int across = static_cast<int>((out.width + kTile - 1) / kTile);
    const Index down = simt::block_x() / across;
    const Span columns{Index{simt::block_x() % across} * kTile, out.width};
    if (cut == Cut::k) {
      const Index group = simt::block_y(), end = (group + 1) * run;
      const Span depth = offsets != nullptr ? Span{offsets[group], offsets[group + 1]}
                                            : Span{group * run, end < k ? end : k};
      return {group, {down * kTile, m}, columns, depth};
    }
    Index group = 0;
    for (Index past = groups; past - group > 1;) {
      const Index middle = (group + past) / 2;
      first_tile(middle, offsets[middle]) <= down ? group = middle : past = middle;
    }
    const Index first = offsets[group] + (down - first_tile(group, offsets[group])) * kTile;
    return {group, {first, first < offsets[0] ? first : offsets[group + 1]}, columns, {0, k}};
  }

  /// One thread's share of bringing an operand's panels to shared memory. Neighbouring threads take
  /// neighbouring elements, whichever way it is stored.
  class Fetcher {
   public:
    TURNOUT_DEVICE Fetcher(const PlainOperand& operand, Index group, Span outer)
        : operand_(operand),
          runs_along_k_(operand.k_stride == 1),
          outer_(runs_along_k_ ? simt::thread() / kDepth : simt::thread() % kTile),
          k_(runs_along_k_ ? simt::thread() % kDepth : simt::thread() / kTile),
          outers_(at_most(outer.end - outer.first, kTile)),
          start_(group * operand.group_stride + (outer.first + outer_) * operand.outer_stride) {}

    TURNOUT_DEVICE void fetch(Span depth) {
      operand_.is_bf16 ? fetch_as<std::uint16_t>(depth) : fetch_as<std::uint32_t>(depth);
    }

    /// With `splits_packs`, the first halves of all packs come before the second halves, so that
    /// threads read neighbouring quads.
    TURNOUT_DEVICE void stash(Panel& panel, bool splits_packs) const {
      TURNOUT_UNROLL
      for (int i = 0; i < kFetched; ++i) {
        const unsigned outer = outer_ + i * outer_step(), quad = outer / 4;
        panel[k_ + i * k_step()][splits_packs ? quad / 2 + quad % 2 * 8 : quad].at[outer % 4] =
            simt::float_from(bits_[i] << (operand_.is_bf16 ? 16 : 0));
      }
    }

   private:
    static TURNOUT_DEVICE int at_most(Index count, int most) {
      return count < most ? static_cast<int>(count) : most;
    }
    TURNOUT_DEVICE int outer_step() const { return runs_along_k_ ? kThreads / kDepth : 0; }
    TURNOUT_DEVICE int k_step() const { return runs_along_k_ ? 0 : kThreads / kTile; }

    template <class Element>
    TURNOUT_DEVICE void fetch_as(Span depth) {
      const int depths = at_most(depth.end - depth.first, kDepth);
      const Index step = outer_step() * operand_.outer_stride + k_step() * operand_.k_stride;
      Index at = start_ + (depth.first + k_) * operand_.k_stride;
      TURNOUT_UNROLL
      for (int i = 0; i < kFetched; ++i, at += step) {
        const bool is_inside = outer_ + i * outer_step() < outers_ && k_ + i * k_step() < depths;
        bits_[i] = is_inside ? static_cast<const Element*>(operand_.data)[at] : 0;
      }
    }

    const PlainOperand& operand_;
    bool runs_along_k_;
    int outer_, k_, outers_;
    Index start_;
    std::uint32_t bits_[kFetched]{};
  };

  static TURNOUT_DEVICE void add_panels(const Shared& shared, int down, int across,
                                        Pack (&sums)[kOwnRows]) {
    TURNOUT_UNROLL
    for (int depth = 0; depth < kDepth; ++depth) {
      const Quad left = shared.a[depth][down];
      const Quad low = shared.b[depth][across], high = shared.b[depth][across + 8];
      TURNOUT_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        TURNOUT_UNROLL
        for (int j = 0; j < 4; ++j) sums[i][j] += left.at[i] * low.at[j];
        TURNOUT_UNROLL
        for (int j = 0; j < 4; ++j) sums[i][4 + j] += left.at[i] * high.at[j];
      }
    }
  }

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const Task task = find_task();
    if (task.rows.first >= task.rows.end) return;
    if (accumulates && task.depth.first >= task.depth.end) return;
    const int down = simt::thread() / 8, across = simt::thread() % 8;
    const Index row = task.rows.first + Index{down} * kOwnRows;
    const Index column = task.columns.first + Index{across} * kPackElements;
    const bool has_outputs = row < task.rows.end && column < task.columns.end;

    Fetcher left(a, task.group, task.rows), right(b, task.group, task.columns);
    Pack sums[kOwnRows] = {};
    left.fetch(task.depth);
    right.fetch(task.depth);
    for (Span rest = task.depth; rest.first < rest.end;) {
      left.stash(shared.a, false);
      right.stash(shared.b, true);
      simt::sync_block();
      // The next panels are loaded while these are multiplied.
      rest.first += kDepth;
      left.fetch(rest);
      right.fetch(rest);
      if (has_outputs) add_panels(shared, down, across, sums);
      simt::sync_block();
    }
    if (!has_outputs) return;

    Rows own = out;
    own.data += task.group * out_group_bytes;
    TURNOUT_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      TURNOUT_UNROLL
      for (int j = 0; j < kPackElements; ++j) sums[i][j] *= factor;
      if (row + i < task.rows.end) own.write(row + i, column, sums[i], accumulates);
    }
  }
};

}  // namespace turnout::cuda
