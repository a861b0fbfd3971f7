#pragma once

#include "backend/cpu/gemm/tile_worker.h"

// A TiledGemm while decoding. With a few rows, its time is that of reading the weights, so they are
// not packed: each thread streams through a stretch of them, and takes dot products with the rows.
// Quantised weights are dequantised a few lines at a time, into the first-level cache.

namespace turnout::cpu {

/// Whether all operands of the job's groups have their lines along the depth.
bool can_stream(const TileJob& job);
/// `scratch` has a row of `tile_scratch_floats` for each thread.
void stream_weights(const Context& context, const TileJob& job, const Tensor& scratch);

}  // namespace turnout::cpu
