#pragma once

#include "train/run.h"

// What a run says before its first step.

namespace turnout {

/// The model, the data and the layout, and warnings about them.
void announce(const Run& run, const RunPlan& plan, const Notify& notify);
void announce_resume(const Run& run, const std::vector<RunRecord::Change>& changes,
                     const Notify& notify);

}  // namespace turnout
