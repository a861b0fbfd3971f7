#include "train/divergence.h"

#include <algorithm>

namespace turnout {
namespace {

// An ordinary spike is over within a few dozen steps, and is nowhere near four times the limit.
constexpr Index kLongestSpike = 100, kLongestSoaring = 5;
constexpr double kSoaringFactor = 4;

}  // namespace

void DivergenceWatch::note(Index step, double loss, double max_rise) {
  if (calm_step == 0) start_from(step, loss);
  const double limit = lowest_mean + max_rise;
  soaring_steps = loss > kSoaringFactor * limit ? soaring_steps + 1 : 0;
  if (loss > limit) return;
  calm_step = step;
  mean = 0.9 * mean + 0.1 * loss;
  lowest_mean = std::min(lowest_mean, mean);
}

bool DivergenceWatch::is_overdue(Index step) const {
  return step - calm_step >= kLongestSpike || soaring_steps >= kLongestSoaring;
}

// That batch's loss may have been just within the limit, so there is a margin.
bool DivergenceWatch::are_weights_sound(double loss, double max_rise) const {
  return loss <= lowest_mean + 1.25 * max_rise;
}

bool DivergenceWatch::is_data_harder(double on_calm, double on_high, double max_rise) const {
  return on_calm <= lowest_mean + max_rise && on_high > on_calm + max_rise / 2;
}

Json DivergenceWatch::to_json() const {
  return {{"mean", mean},
          {"lowest_mean", lowest_mean},
          {"calm_step", calm_step},
          {"soaring_steps", soaring_steps}};
}

DivergenceWatch DivergenceWatch::from_json(const Json& stored) {
  return {stored.value("mean", 0.0), stored.value("lowest_mean", 0.0),
          stored.value("calm_step", Index{0}), stored.value("soaring_steps", Index{0})};
}

}  // namespace turnout
