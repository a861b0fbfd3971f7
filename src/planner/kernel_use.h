#pragma once

#include "backend/self_check.h"
#include "model/spec.h"
#include "planner/config.h"

namespace turnout {

/// The kernels that a GPU checks before this run, at the sizes of the first mixer of each kind.
/// The config has its mesh set.
KernelUse kernel_use(const PlannerConfig& config, const ModelSpec& spec);

}  // namespace turnout
