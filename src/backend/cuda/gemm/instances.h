#pragma once

#include <algorithm>
#include <array>

#include "backend/cuda/views.h"

// The CUTLASS kernels that are built, and the choice between them. Each adds about a megabyte, so
// there is one for each GEMM and architecture, and a second only for few rows or columns.

namespace turnout::cuda {

/// out [m, n] = a [m, k] · b [n, k]ᵀ, where `out` has contiguous rows.
enum class GemmKind : std::uint8_t {
  forward,          // a and b are both contiguous along k.
  input_gradient,   // b is contiguous along n.
  weight_gradient,  // Neither is contiguous along k, so a group may have any number of rows.
  weight_gradient_f32,
};

constexpr bool is_weight_gradient(GemmKind kind) { return kind >= GemmKind::weight_gradient; }
constexpr bool a_runs_along_k(GemmKind kind) { return !is_weight_gradient(kind); }
constexpr bool b_runs_along_k(GemmKind kind) { return kind == GemmKind::forward; }

/// The offset of element (outer, k) in `a` or `b`. The library checks at loading that CUTLASS
/// agrees.
constexpr Index offset_in(bool runs_along_k, Index stride, Index outer, Index k) {
  return runs_along_k ? outer * stride + k : k * stride + outer;
}

struct Instance {
  enum class Schedule : std::uint8_t { multistage, pingpong, cooperative, one_sm, two_sm };

  int architecture;
  GemmKind kind;
  Schedule schedule;
  int tile_m, tile_n, tile_k;
  int cluster_m = 1, cluster_n = 1;
  /// The instance is for average groups of at most this many rows.
  Index most_rows = Index{1} << 31;
};

constexpr int kPortable = 80;

// A call takes the first row that fits. cmake/Cuda.cmake reads each row's architecture from its
// line.
constexpr auto kInstances = [] {
  using enum GemmKind;
  using enum Instance::Schedule;
  return std::to_array<Instance>({
      {100, forward, one_sm, 128, 128, 64, 1, 1, 128},
      {100, forward, two_sm, 256, 256, 64, 2, 1},
      {100, input_gradient, one_sm, 128, 128, 64, 1, 1, 128},
      {100, input_gradient, two_sm, 256, 256, 64, 2, 1},
      {100, weight_gradient, two_sm, 256, 256, 64, 2, 1},
      {100, weight_gradient_f32, two_sm, 256, 256, 64, 2, 1},
      {90, forward, pingpong, 64, 128, 64, 1, 1, 64},
      {90, forward, cooperative, 128, 256, 64, 1, 2},
      {90, input_gradient, pingpong, 64, 128, 64, 1, 1, 64},
      {90, input_gradient, pingpong, 128, 128, 64, 1, 2},
      {90, weight_gradient, pingpong, 128, 128, 64, 1, 2},
      {90, weight_gradient_f32, pingpong, 128, 128, 64, 1, 2},
      {kPortable, forward, multistage, 128, 128, 32},
      {kPortable, input_gradient, multistage, 128, 128, 32},
      {kPortable, weight_gradient, multistage, 128, 128, 32},
      {kPortable, weight_gradient_f32, multistage, 128, 128, 32},
  });
}();

// Blackwell's two-SM kernels need a cluster of two along m, and no others have one.
static_assert(std::ranges::all_of(kInstances, [](const Instance& instance) {
  return (instance.cluster_m == 2) == (instance.schedule == Instance::Schedule::two_sm);
}));

/// Returns a row of kInstances. `architecture` is 90 for 9.0, and at least kPortable; `n` is the
/// output's width. The choice cannot depend on each group's size, which only the GPU knows.
constexpr int choose_instance(int architecture, GemmKind kind, Index rows, Index groups, Index n) {
  int number = 0;
  for (const Instance& instance : kInstances) {
    const bool runs = instance.architecture == architecture || instance.architecture == kPortable;
    // A cluster computes all of its columns, so a wide one would waste most of its work on an
    // adapter's narrow output, however many rows there are.
    const bool fits = rows <= instance.most_rows * groups || n <= instance.tile_n;
    if (runs && instance.kind == kind && fits) break;
    ++number;
  }
  return number;
}

}  // namespace turnout::cuda
