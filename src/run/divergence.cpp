#include "run/divergence.h"

#include <algorithm>
#include <cmath>

namespace turnout {
namespace {

// An ordinary spike is over within a few dozen steps, and is nowhere near four times the limit.
constexpr Index kLongestSpike = 100, kLongestBlowup = 5;
constexpr double kBlowupFactor = 4;

// A model soon forgets easier data, so a rise is probed at each of its first steps, then seldom.
constexpr Index kProbeInterval = 10;

}  // namespace

void DivergenceDetector::note(Index step, double loss, double max_rise) {
  if (stable_step == 0) mean = baseline = loss;
  // With the cap, one huge loss does not outlast its spike.
  mean = 0.9 * mean + 0.1 * std::min(loss, baseline + kBlowupFactor * max_rise);
  baseline = std::isinf(max_rise) ? mean : std::min(baseline, mean);
  const double rise = mean - baseline;
  raised_steps = rise > max_rise / 4 ? raised_steps + 1 : 0;
  spike_steps = rise > (spike_steps > 0 ? max_rise / 2 : max_rise) ? spike_steps + 1 : 0;
  blowup_steps = loss > kBlowupFactor * (baseline + max_rise) ? blowup_steps + 1 : 0;
  if (rise > max_rise / 16) return;
  stable_step = step;
  stable_loss = loss;
}

bool DivergenceDetector::wants_probe(double max_rise) const {
  return is_overdue(max_rise) || (raised_steps > 0 && (raised_steps < kProbeInterval ||
                                                       raised_steps % kProbeInterval == 0));
}

bool DivergenceDetector::is_overdue(double max_rise) const {
  return (spike_steps >= kLongestSpike && mean > baseline + max_rise) ||
         blowup_steps >= kLongestBlowup;
}

bool DivergenceDetector::is_data_harder(double loss_increase, double max_rise) const {
  return loss_increase <= std::min(mean - baseline, max_rise) / 2;
}

bool DivergenceDetector::are_weights_sound(double loss_increase, double max_rise) const {
  return loss_increase <= (spike_steps > 0 ? max_rise / 2 : max_rise);
}

Json DivergenceDetector::to_json() const {
  return {{"mean", mean},
          {"level", baseline},
          {"calm_step", stable_step},
          {"calm_loss", stable_loss},
          {"raised_steps", raised_steps},
          {"spike_steps", spike_steps},
          {"soaring_steps", blowup_steps}};
}

DivergenceDetector DivergenceDetector::from_json(const Json& stored) {
  const auto count = [&](const char* key) { return stored.value(key, Index{0}); };
  return {stored.value("mean", 0.0),      stored.value("level", 0.0), count("calm_step"),
          stored.value("calm_loss", 0.0), count("raised_steps"),      count("spike_steps"),
          count("soaring_steps")};
}

}  // namespace turnout
