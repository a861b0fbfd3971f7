#pragma once

#include "planner/hardware.h"
#include "planner/run_plan.h"

// The lines about a plan that `plan`, `train` and `eval` share.

namespace turnout {

/// How many layers each part of the pipeline has.
std::vector<Index> layers_by_part(const RunPlan& plan);
/// For example "data=2 expert=4 context=2".
std::string describe_mesh(const Layout& layout);
/// One line: the mesh, and how it is scheduled.
std::string describe_layout(const RunPlan& plan);
/// The processor, and those links that so many ranks would use.
std::string describe_speeds(const Speeds& speeds, Index ranks);
/// One line, or nothing if no weight is held in a low-bit format.
std::string describe_quantization(const RunPlan& plan);

}  // namespace turnout
