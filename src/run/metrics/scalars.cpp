#include "run/metrics/scalars.h"

#include <algorithm>
#include <cmath>

namespace turnout {

std::vector<StepScalars> scalars_of(const nlohmann::ordered_json& line) {
  constexpr std::string_view kStart = "start_";
  StepScalars start, own{line.at("step"), {}};
  for (const auto& [name, value] : line.items()) {
    if (name == "step" || !value.is_number() || !std::isfinite(value.get<double>())) continue;
    if (name.starts_with(kStart)) {
      start.values.emplace_back(name.substr(kStart.size()), value);
    } else {
      own.values.emplace_back(name, value);
    }
  }
  for (const char* name : {"worst_load", "worst_rank_load", "dead_experts"}) {
    const std::vector<double> by_layer = line.value(name, std::vector<double>());
    if (!by_layer.empty()) own.values.emplace_back(name, std::ranges::max(by_layer));
  }
  if (start.values.empty()) return {own};
  return {start, own};
}

}  // namespace turnout
