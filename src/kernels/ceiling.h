#pragma once

#include "kernels/context.h"

namespace turnout {

/// The most GFLOP/s that the context's threads reach with its instruction set's multiply-add for
/// `dtype`, on registers alone. It shares no code with the kernels. 0 where there is no such loop.
double measure_ceiling(const Context& context, DType dtype);

}  // namespace turnout
