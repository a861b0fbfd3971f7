#pragma once

#include "backend/cpu/gemm/tile_worker.h"

// How a grouped GEMM is shared among threads. The output is cut into tiles, and a run of tiles is a
// span, which one thread takes. Spans are sized by estimated cost, however unequal the groups are.
// Each thread's first has most of its share. The rest shrink, as in guided self-scheduling, so that
// the threads end together even if some are slower.

namespace turnout::cpu {

/// Fills the job's `tiles` and `span_starts` from its `groups`.
void partition(TileJob& job, int threads);

}  // namespace turnout::cpu
