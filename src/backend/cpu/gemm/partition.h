#pragma once

#include "backend/cpu/gemm/tile_worker.h"

// How a grouped GEMM is shared among threads. The output is cut into tiles, and the list of tiles
// into spans of equal estimated cost, splitting a tile between its rows where a span must end. So a
// thread has as much work as any other, however unequal the groups are, and packs at most one more
// block of the right operand for it.

namespace turnout::cpu {

/// The widest tile whose packed right operand fits L2, in a group of this depth.
Index widest_tile(const MicroKernel& kernel, Index columns, Index sides, Index depth);

/// Fills the job's `tiles` and `span_starts` from its `groups`.
void partition(TileJob& job, int threads);

}  // namespace turnout::cpu
