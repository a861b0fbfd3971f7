#pragma once

#include "planner/run_plan.h"

namespace turnout {

/// What one rank can do in a second.
struct Speeds {
  double gflops = 1000;
  double link_bytes = 12.5e9;  // Bytes that it sends.
};

/// Bytes that a rank sends in a step, under balanced routing.
struct Traffic {
  Index tokens = 0, weights = 0, gradients = 0, pipeline = 0;

  Index total() const { return tokens + weights + gradients + pipeline; }
};

struct Forecast {
  std::vector<Traffic> traffic;  // For the first rank of each stage.
  Simulation simulation;
  double seconds = 0;  // It includes the all-gather of updated weights.
};

/// Simulates a training step, which also checks its schedules.
Forecast forecast(const RunPlan& plan, const Speeds& speeds = {});

/// The pipeline bubble: the fraction of a step that a stage would idle, on average, if transfers
/// were free.
double bubble_of(const RunPlan& plan);

}  // namespace turnout
