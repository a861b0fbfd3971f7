#pragma once

#include "planner/fit.h"

namespace turnout {

/// The routes whose GEMMs take as long as moving one copy of an expert, and its gradient, within an
/// expert-parallel group of so many ranks.
Index expert_copy_cost(const Parameters& parameters, Index expert_ranks,
                       const PlannerConfig& config, const Resources& resources);

/// The room for copies of busy experts that is worth giving each rank of this plan, in each layer.
/// It is 0 if a step has too few tokens to pay for moving one. It does not look at memory.
Index default_expert_copies(const RunPlan& plan, const PlannerConfig& config,
                            const Resources& resources);

}  // namespace turnout
