#include "optim/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace turnout {
namespace {

constexpr double kWsdDecayPart = 0.4;

// A decaying shape falls from 1 to 0 as `progress` goes from 0 to 1.
double shape_of(LrSchedule::Shape shape, double progress) {
  if (shape == LrSchedule::Shape::cosine) return (1 + std::cos(std::numbers::pi * progress)) / 2;
  return shape == LrSchedule::Shape::wsd ? std::min(1.0, (1 - progress) / kWsdDecayPart) : 1;
}

}  // namespace

double learning_rate(const LrSchedule& schedule, Index step, Index steps, RateState& state) {
  step -= state.restart;
  steps -= state.restart;
  const Index warmup = state.restart > 0 ? std::min(schedule.warmup, steps / 2) : schedule.warmup;
  double& decay = state.decay;
  if (step <= warmup)
    return schedule.peak * decay * static_cast<double>(step) / static_cast<double>(warmup);
  // The first step after the warm-up has the peak rate, and the last has the final one.
  const double progress = static_cast<double>(step - warmup - 1) /
                          static_cast<double>(std::max<Index>(steps - warmup - 1, 1));
  const double fallen = (1 - schedule.final_ratio) * (1 - shape_of(schedule.shape, progress));
  decay = std::min(decay, 1 - fallen);
  return schedule.peak * decay;
}

}  // namespace turnout
