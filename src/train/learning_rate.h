#pragma once

#include "train/options.h"

namespace turnout {

/// The rate at a step, counted from 1.
///
/// `decay` is how far the rate has already fallen, from 1 downwards, and is updated. It never
/// rises, so giving a run more steps cannot undo a decay.
double learning_rate(const OptimizerOptions& options, Index step, Index steps, double& decay);

}  // namespace turnout
