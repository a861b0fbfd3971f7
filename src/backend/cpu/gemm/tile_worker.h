#pragma once

#include <atomic>
#include <vector>

#include "backend/cpu/gemm/tiles.h"

// The loop that each thread runs over a TiledGemm's tasks.

namespace turnout::cpu {

/// The most rows in a task, whose accumulators must fit the scratch between blocks of depth.
constexpr Index kMostTaskRows = 768;

struct TileJob {
  const Simd& simd;
  const MicroKernel& kernel;
  Index columns, sides;
  const Epilogue* epilogue = nullptr;  // If it is null, results go straight to `out`.
  Tensor out{};
  bool accumulates = false, is_non_temporal = false;

  std::vector<GemmProblem> groups{};
  std::vector<TileTask> tasks{};
  Index workers = 0;
  std::atomic<Index> next_task = 0;
};

/// How much of a term's depth is packed at once.
Index block_depth(const MicroKernel& kernel, Index depth);
Index tile_scratch_floats(const MicroKernel& kernel, bool dequantizes);
/// Runs `first_task`, and then takes others from the job until none is left.
void work_on_tiles(TileJob& job, Index first_task, float* scratch);

}  // namespace turnout::cpu
