#pragma once

#include "model/spec.h"
#include "planner/config.h"

namespace turnout {

/// The layout that the settings describe on so many ranks, with `overlap` still off. What cannot
/// work is refused, with the nearest settings that can.
Layout choose_layout(const PlannerConfig& config, const ModelSpec& spec, Index ranks);

}  // namespace turnout
