#pragma once

#include "planner/hardware.h"
#include "planner/run_plan.h"

namespace turnout {

/// Bytes that a rank sends in a step, under balanced routing.
struct Traffic {
  Index tokens = 0, weights = 0, gradients = 0, pipeline = 0, context = 0;

  Index total() const { return tokens + weights + gradients + pipeline + context; }
  Traffic& operator+=(const Traffic& more);
};

struct Forecast {
  // For the first rank of each stage.
  std::vector<Traffic> traffic;
  std::vector<double> compute_seconds;  // With the update, and what transfers take of its cores.

  Simulation simulation;
  double seconds = 0;  // It includes the update, and the all-gather of the new weights.
};

/// Simulates a training step, which also checks its schedules.
Forecast forecast(const RunPlan& plan, const Speeds& speeds);

/// The pipeline bubble: the fraction of a step that a stage would idle, on average, if transfers
/// were free.
double bubble_of(const RunPlan& plan, Speeds speeds);

}  // namespace turnout
