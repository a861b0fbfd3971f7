#pragma once

#include "planner/devices.h"

namespace turnout {

/// What `turnout plan` has found.
struct PlanFindings {
  const PlacedRun& placed;
  const PlannerConfig& config;
  std::string model;
  std::optional<double> tokens;  // In the whole run, if that is known.
  std::vector<std::string> notes, warnings;

  Speeds speeds() const { return placed.resources.speeds(config); }
  double tokens_per_second(const Forecast& forecast) const {
    return static_cast<double>(config.batch * config.seq_len) / forecast.seconds;
  }
  std::optional<double> seconds_in_all(const Forecast& forecast) const {
    return tokens ? std::optional(*tokens / tokens_per_second(forecast)) : std::nullopt;
  }
};

constexpr double kSecondsInDay = 86400;

std::string plan_as_text(const PlanFindings& findings);
std::string plan_as_json(const PlanFindings& findings);

}  // namespace turnout
