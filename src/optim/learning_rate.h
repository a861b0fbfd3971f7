#pragma once

#include "settings/given.h"

namespace turnout {

/// Where a run's learning rate stands.
struct RateState {
  /// The step after which its schedule last began. A run that is given more steps once its rate has
  /// decayed begins a new schedule, over the steps that are left.
  Index restart = 0;
  double decay = 1;  // How far the rate has fallen since. Within a schedule it never rises.
};

/// The rate at a step, counted from 1. It updates `state`.
double learning_rate(const OptimizerOptions& options, Index step, Index steps, RateState& state);

}  // namespace turnout
