#pragma once

#include "core/integers.h"

namespace turnout {

struct LrSchedule {
  /// `wsd` is warm-up, stable, decay.
  enum class Shape : std::uint8_t { constant, cosine, wsd };

  double peak = 0;
  Shape shape = Shape::wsd;
  Index warmup = 0;
  double final_ratio = 0.02;
};

/// Where a run's learning rate stands.
struct RateState {
  /// The step after which its schedule last began. A run that is given more steps once its rate has
  /// decayed begins a new schedule, over the steps that are left.
  Index restart = 0;
  double decay = 1;  // The factor that the rate has fallen to. Within a schedule it never rises.
};

/// The rate at a step, counted from 1. It updates `state`. After a linear warm-up, it is
///   peak · (1 - (1 - final_ratio) · (1 - shape(progress)))
double learning_rate(const LrSchedule& schedule, Index step, Index steps, RateState& state);

}  // namespace turnout
