#pragma once

#include "train/run.h"

namespace turnout {

/// Warns of settings and data that a run accepts, but that are unlikely to be what was meant.
void log_config_warnings(const Run& run, const Log& log);

}  // namespace turnout
