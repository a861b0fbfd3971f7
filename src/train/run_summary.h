#pragma once

#include "planner/devices.h"
#include "train/run.h"

// What a run says before its first step.

namespace turnout {

/// Describes the model, the data and the layout, and warns of anything unlikely in them.
void log_run_summary(const Run& run, const PlacedRun& placed, const Log& log);
void log_resume(const Run& run, const std::vector<RunRecord::Change>& changes, const Log& log);

}  // namespace turnout
