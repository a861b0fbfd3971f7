#pragma once

#include <string>
#include <utility>
#include <vector>

#include "io/json.h"

namespace turnout {

/// Keys of metrics.jsonl with their values, in the order in which they are written.
using NamedMetrics = std::vector<std::pair<std::string, double>>;

/// The points that one step adds to a chart of each metric.
struct StepScalars {
  Index step = 0;
  NamedMetrics values;
};

/// A line of metrics.jsonl as TensorBoard and the trackers chart it: each finite number, and the
/// maximum over layers of `worst_load`, `worst_rank_load` and `dead_experts`. The validation from
/// before the first update comes first, as step 0, with "start_" taken off its keys.
std::vector<StepScalars> scalars_of(const nlohmann::ordered_json& line);

}  // namespace turnout
