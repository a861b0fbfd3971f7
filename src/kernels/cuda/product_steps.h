#pragma once

#include "kernels/cuda/elements.h"

// What runs around a grouped product. A step is run once for each index below its `count`, in any
// order or at once.

namespace turnout::cuda {

/// The arrays that CUTLASS reads, each with an entry for every group.
struct GroupProblems {
  std::int32_t* shapes;  // m, n, k
  void **a, **b, **out;
  Index *a_strides, *b_strides, *out_strides;  // In elements.
};

/// Where each group's part of a matrix or a stack starts.
struct GroupedMatrix {
  char* data;
  Index stride;
  Index group_bytes, row_bytes;  // One of them is 0.

  TURNOUT_ANYWHERE char* start(Index group, Index first_row) const {
    return data + group * group_bytes + first_row * row_bytes;
  }
};

/// Offsets that are not in order leave every group empty. The largest group goes first, so that
/// small ones even out the end; an empty one gets no tiles, and so is left as it is.
struct PlanProducts {
  const Index* offsets;
  Index groups, rows;
  bool cuts_depth;  // Or else m.
  std::int32_t m, n, k;
  GroupedMatrix a, b, out;
  GroupProblems problems;
  Index* checked_offsets;
  FaultFlag fault;

  Index count() const { return groups; }

  TURNOUT_ANYWHERE void operator()(Index group) const {
    const auto size_of = [this](Index each) {
      return static_cast<Index>(static_cast<std::uint64_t>(offsets[each + 1]) - offsets[each]);
    };
    const Index own = size_of(group);
    Index place = 0, first_bad = offsets[0] == 0 ? groups : 0;
    for (Index other = groups - 1; other >= 0; --other) {
      const bool is_bad = offsets[other + 1] < offsets[other] || offsets[other + 1] > rows;
      if (is_bad && other < first_bad) first_bad = other;
      place += size_of(other) > own || (size_of(other) == own && other < group) ? 1 : 0;
    }
    const bool is_valid = first_bad == groups;
    if (!is_valid) {
      place = group;
      if (group == 0) fault.raise(FaultFlag::kOffsets, first_bad);
    }
    const Index first = is_valid ? offsets[group] : 0;
    const auto size = static_cast<std::int32_t>(is_valid ? own : 0);
    if (group == 0) checked_offsets[0] = 0;
    checked_offsets[group + 1] = first + size;

    problems.shapes[3 * place] = cuts_depth && size > 0 ? m : size;
    problems.shapes[3 * place + 1] = n;
    problems.shapes[3 * place + 2] = !cuts_depth ? k : size > 0 ? size : 1;
    problems.a[place] = a.start(group, size > 0 ? first : 0);
    problems.b[place] = b.start(group, size > 0 ? first : 0);
    problems.out[place] = out.start(group, size > 0 ? first : 0);
    problems.a_strides[place] = a.stride;
    problems.b_strides[place] = b.stride;
    problems.out_strides[place] = out.stride;
  }
};

/// Zeroes the rows past the last group.
struct ClearTail {
  static constexpr Index kThreads = 16384;

  PackRows out;
  Index rows, packs;
  const Index* end;

  static Index count() { return kThreads; }

  TURNOUT_ANYWHERE void operator()(Index thread) const {
    for (Index i = *end * packs + thread; i < rows * packs; i += kThreads)
      out.at(i / packs, i % packs) = {};
  }
};

/// Zeroes the weight gradient of each empty group, of either type.
struct ClearEmptyGroups {
  static constexpr Index kThreads = 2048;  // For each group.

  PackRows out;  // The first group's.
  Index groups, group_packs, rows, packs;
  const Index* offsets;

  Index count() const { return groups * kThreads; }

  TURNOUT_ANYWHERE void operator()(Index thread) const {
    const Index group = thread / kThreads;
    if (offsets[group + 1] > offsets[group]) return;
    for (Index i = thread % kThreads; i < rows * packs; i += kThreads)
      out.at(i / packs, group * group_packs + i % packs) = {};
  }
};

}  // namespace turnout::cuda
