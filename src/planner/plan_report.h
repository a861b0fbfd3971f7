#pragma once

#include "planner/forecast.h"

namespace turnout {

std::string plan_as_text(const RunPlan& plan, std::string_view model, std::string_view device,
                         const Forecast& forecast, const Speeds& speeds);
std::string plan_as_json(const RunPlan& plan, std::string_view device, const Forecast& forecast,
                         const std::vector<std::string>& warnings);

/// How many layers each part of the pipeline has.
std::vector<Index> layers_by_part(const RunPlan& plan);
/// One line: the mesh, and how it is scheduled.
std::string describe_layout(const RunPlan& plan);
/// One line, or nothing if no weight is held in a low-bit format.
std::string describe_quantization(const RunPlan& plan);

}  // namespace turnout
