#pragma once

#include <optional>
#include <vector>

#include "backend/cpu/gemm/tiles.h"

// The loop that each thread runs over a TiledGemm's tiles.

namespace turnout::cpu {

/// The most rows in a tile, whose accumulators must fit the scratch between blocks of depth.
constexpr Index kMostTileRows = 768;

struct TileJob {
  const Simd& simd;
  const MicroKernel& kernel;
  Index columns, sides;
  Index extra_depth = 0;
  const Epilogue* epilogue = nullptr;  // If it is null, results go straight to `out`.
  Tensor out{};
  bool accumulates = false, is_non_temporal = false;

  std::vector<GemmProblem> groups{};
};

/// How much of a term's depth is packed at once.
Index block_depth(const MicroKernel& kernel, Index depth);
Index tile_scratch_floats(const MicroKernel& kernel, Index extra_depth, bool dequantizes);
/// Computes the tiles that `take_tile` gives, until it has none.
void work_on_tiles(const TileJob& job, FunctionRef<std::optional<OutputTile>()> take_tile,
                   float* scratch);

}  // namespace turnout::cpu
