#pragma once

#include "planner/run_plan.h"

namespace turnout {

/// The room for copies of busy experts that is worth giving each rank of this plan, in each layer.
/// It is 0 if a step has too few tokens to pay for moving one. It does not look at memory.
Index default_expert_copies(const RunPlan& plan);

}  // namespace turnout
