#pragma once

#include "backend/cpu/backend.h"
#include "ops/kernels.h"

namespace turnout::cpu {

TURNOUT_FOR_EACH_KERNEL(TURNOUT_DECLARE_KERNEL)

}  // namespace turnout::cpu
