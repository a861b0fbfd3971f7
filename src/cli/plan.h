#pragma once

#include <optional>

#include "core/integers.h"
#include "turnout/turnout.h"

// What `turnout plan` says.

namespace turnout {

struct PlanRequest {
  Index ranks = 0;                 // 0 takes the fewest that the mesh allows.
  std::optional<double> tokens{};  // In the whole run, in place of what its steps make.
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
