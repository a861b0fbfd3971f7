#pragma once

#include "backend/cuda/driver.h"
#include "backend/cuda/reduce.h"

// The kernels that run before and after a grouped GEMM: they describe its problems to CUTLASS, and
// zero the output that it does not write.

namespace turnout::cuda {

/// Where each group's part of a matrix or a stack starts.
struct GroupedMatrix {
  char* data;
  Index stride;
  /// One is 0: groups are either the matrices of a stack, or runs of rows.
  Index group_bytes, row_bytes;

  TURNOUT_DEVICE char* start(Index group, Index first_row) const {
    return data + group * group_bytes + first_row * row_bytes;
  }
};

/// What CUTLASS is told of each group.
struct GroupLayout {
  bool cuts_depth;       // Whether the groups divide k, as in a weight gradient, and not m.
  std::int32_t m, n, k;  // The size that the groups divide is not read.
  GroupedMatrix a, b, out;
  GroupProblems problems;  // Null if the fallback kernel runs.

  /// An empty group gets no tiles, and so is left as it is. CUTLASS mishandles a depth of 0.
  TURNOUT_DEVICE void describe(Index place, Index group, Index first, std::int32_t size) const {
    const std::int32_t depth = size > 0 ? size : 1;
    const Index first_row = size > 0 ? first : 0;
    problems.shapes[3 * place] = cuts_depth && size > 0 ? m : size;
    problems.shapes[3 * place + 1] = n;
    problems.shapes[3 * place + 2] = cuts_depth ? depth : k;
    problems.a[place] = a.start(group, first_row);
    problems.b[place] = b.start(group, first_row);
    problems.out[place] = out.start(group, first_row);
    problems.a_strides[place] = a.stride;
    problems.b_strides[place] = b.stride;
    problems.out_strides[place] = out.stride;
  }
};

/// Checks the offsets and fills GroupProblems, with a warp for each offset. Invalid offsets leave
/// every group empty. The largest group goes first, so that small ones even out the end.
struct PlanGroups {
  static constexpr int kThreads = 128, kWarps = kThreads / simt::kWarp;

  const Index* offsets;
  int groups;
  Index rows;
  bool follows_others;  // They are a call's later groups, so need not start at row 0.
  Index* checked_offsets;
  GroupLayout layout;
  ErrorFlag error_flag;

  /// A group's rows. The subtraction is unsigned, because unchecked offsets could overflow it.
  TURNOUT_DEVICE std::uint64_t size_of(int group) const {
    return static_cast<std::uint64_t>(offsets[group + 1]) - offsets[group];
  }

  TURNOUT_DEVICE void operator()() const {
    const int group = simt::block_x() * kWarps + simt::warp();
    if (group > groups) return;
    const std::uint64_t own = group < groups ? size_of(group) : 0;
    const int none = groups + 1;
    int ahead = 0, first_bad = offsets[0] == 0 || (follows_others && offsets[0] > 0) ? none : 0;
    for (int other = simt::lane(); other < groups; other += simt::kWarp) {
      const bool is_bad = offsets[other + 1] < offsets[other] || offsets[other + 1] > rows;
      if (is_bad && other < first_bad) first_bad = other;
      ahead += size_of(other) > own || (size_of(other) == own && other < group) ? 1 : 0;
    }
    ahead = reduce_warp(ahead, Sum{});
    first_bad = reduce_warp(first_bad, [](int x, int y) { return x < y ? x : y; });
    if (simt::lane() != 0) return;

    const bool is_valid = first_bad == none;
    if (!is_valid && group == 0) error_flag.raise(ErrorFlag::kOffsets, first_bad);
    checked_offsets[group] = is_valid ? offsets[group] : 0;
    if (group == groups || layout.problems.shapes == nullptr) return;
    layout.describe(ahead, group, offsets[group], is_valid ? static_cast<std::int32_t>(own) : 0);
  }
};

/// Zeroes rows, a warp to a row. There are few blocks, since there is seldom much to do.
struct RowClearing {
  static constexpr int kThreads = 256, kWarps = kThreads / simt::kWarp;

  static TURNOUT_DEVICE void clear(const Rows& out, Index first, Index end) {
    for (Index row = first + Index{simt::block_x()} * kWarps + simt::warp(); row < end;
         row += Index{simt::blocks_x()} * kWarps) {
      for (Index column = Index{simt::lane()} * kPackElements; column < out.width;
           column += Index{simt::kWarp} * kPackElements) {
        out.store(row, column, {});
      }
    }
  }
};

/// Zeroes the rows past the last group.
struct ClearTail : RowClearing {
  Rows out;
  Index rows;
  const Index* last_offset;

  TURNOUT_DEVICE void operator()() const { clear(out, *last_offset, rows); }
};

/// Zeroes the weight gradient of each empty group. The grid's y is the group.
struct ClearEmptyGroups : RowClearing {
  Rows out;  // The first group's matrix.
  Index rows, group_bytes;
  const Index* offsets;

  TURNOUT_DEVICE void operator()() const {
    const Index group = simt::block_y();
    if (offsets[group + 1] > offsets[group]) return;
    Rows own = out;
    own.data += group * group_bytes;
    clear(own, 0, rows);
  }
};

}  // namespace turnout::cuda
