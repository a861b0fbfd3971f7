#pragma once

#include "backend/cuda/launch.h"
#include "ops/kernels.h"

namespace turnout::cuda {

#define TURNOUT_DECLARE_UNWRITTEN(name) [[gnu::weak]] decltype(::turnout::name) name;
TURNOUT_FOR_EACH_KERNEL(TURNOUT_DECLARE_UNWRITTEN)

}  // namespace turnout::cuda
