#pragma once

#include "planner/forecast.h"
#include "turnout/turnout.h"

// What `turnout plan` says.

namespace turnout {

struct PlanRequest {
  Index ranks = 0;  // 0 takes the fewest that the mesh allows.
  Speeds speeds{};
  bool as_json = false;
  std::string drawing{};  // For an SVG of the schedule, if one is wanted.
};

struct PlanReport {
  std::string text;
  std::vector<std::string> warnings;
};

/// Takes a training command's settings. It reads only the model's config.
PlanReport report_plan(const Settings& settings, const PlanRequest& request);

}  // namespace turnout
