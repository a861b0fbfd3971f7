#pragma once

#include "backend/cuda/launch.h"
#include "ops/kernels.h"

namespace turnout::cuda {

TURNOUT_FOR_EACH_KERNEL(TURNOUT_DECLARE_KERNEL)

}  // namespace turnout::cuda
