#pragma once

#include "train/run.h"

namespace turnout {

/// Settings and data that a run accepts, but that are unlikely to be what was meant.
void warn_of_oddities(const Run& run, const Notify& notify);

}  // namespace turnout
