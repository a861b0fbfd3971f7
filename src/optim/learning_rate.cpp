#include "optim/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace turnout {
namespace {

constexpr double kWsdDecayPart = 0.4;

// From 1 to 0, as `progress` goes from 0 to 1.
double shape_of(const std::string& schedule, double progress) {
  if (schedule == "cosine") return (1 + std::cos(std::numbers::pi * progress)) / 2;
  return schedule == "wsd" ? std::min(1.0, (1 - progress) / kWsdDecayPart) : 1;
}

}  // namespace

double learning_rate(const OptimizerOptions& options, Index step, Index steps, RateState& state) {
  step -= state.restart;
  steps -= state.restart;
  const Index warmup = state.restart > 0 ? std::min(options.warmup, steps / 2) : options.warmup;
  double& decay = state.decay;
  if (step <= warmup)
    return options.lr * decay * static_cast<double>(step) / static_cast<double>(warmup);
  // The first step after the warm-up has the peak rate, and the last has the final one.
  const double progress = static_cast<double>(step - warmup - 1) /
                          static_cast<double>(std::max<Index>(steps - warmup - 1, 1));
  const double fallen = (1 - options.final_lr_ratio) * (1 - shape_of(options.schedule, progress));
  decay = std::min(decay, 1 - fallen);
  return options.lr * decay;
}

}  // namespace turnout
