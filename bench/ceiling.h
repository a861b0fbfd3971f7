#pragma once

#include "core/dtype.h"

namespace turnout::bench {

/// The most GFLOP/s that this many threads reach with the processor's widest multiply-add for
/// `dtype`, on registers alone. It is independent of turnout's kernels. Intel's AMX is not counted.
double measure_ceiling(DType dtype, int threads);

}  // namespace turnout::bench
