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

/// How many layers each part of the pipeline has.
std::vector<Index> layers_by_part(const RunPlan& plan);
/// For example "data=2 expert=4 context=2".
std::string describe_mesh(const Layout& layout);
/// One line: the mesh, and how it is scheduled.
std::string describe_layout(const RunPlan& plan);
/// The processor, and those links that so many ranks would use.
std::string describe_speeds(const Speeds& speeds, Index ranks);
/// One line, or nothing if no weight is held in a low-bit format.
std::string describe_quantization(const RunPlan& plan);

}  // namespace turnout
