#pragma once

#include "model/spec.h"
#include "planner/config.h"

namespace turnout {

/// For settings that allow no layout on so many ranks. It says why, and names the nearest that do.
[[noreturn]] void refuse_unworkable(const PlannerConfig& config, const ModelSpec& spec,
                                    Index ranks);

}  // namespace turnout
