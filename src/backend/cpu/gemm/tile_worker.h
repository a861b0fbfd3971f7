#pragma once

#include <atomic>
#include <vector>

#include "backend/cpu/gemm/tiles.h"

// What each thread does with the tasks that a TiledProduct has cut.

namespace turnout::cpu {

/// Each task packs its right side anew, and keeps its sums between blocks of depth.
constexpr Index kMostTaskRows = 768;

struct TileJob {
  const MicroKernel& kernel;
  Index columns, sides;
  const Epilogue* epilogue = nullptr;  // Or else these three.
  Tensor out{};
  bool accumulates = false, streams = false;

  std::vector<GroupProduct> groups{};
  std::vector<TileTask> tasks{};
  Index workers = 0;
  std::atomic<Index> next_task = 0;
};

/// How much of a term's depth is packed at once.
Index block_depth(const MicroKernel& kernel, Index depth);
Index tile_scratch_floats(const MicroKernel& kernel);
/// Does the first task, and then others until none is left.
void work_on_tiles(TileJob& job, Index first_task, float* scratch);

}  // namespace turnout::cpu
