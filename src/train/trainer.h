#pragma once

#include "train/run.h"

namespace turnout {

/// Collective. Trains a run until it is over or must stop, and leaves its checkpoint and result.
/// `time_limit` counts from `started_at`.
TrainResult train_run(Run run, const TrainCallbacks& callbacks, const Log& log, double started_at);

}  // namespace turnout
