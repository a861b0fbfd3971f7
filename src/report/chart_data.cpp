#include "report/chart_data.h"

#include <cmath>
#include <numeric>

namespace turnout {
namespace {

// The layers' heat maps have this many cells between them, at about four bytes a cell. That leaves
// 61 layers of 256 experts with 16 windows each.
constexpr Index kMostHeatMapCells = Index{1} << 18;

template <class Summarise>
Json windows_as_json(std::span<const StepWindow> windows, const Summarise& summarise) {
  Json rows = Json::array();
  for (const StepWindow& window : windows)
    rows.push_back(Json::array({window.first_step, window.last_step, summarise(window)}));
  return rows;
}

double mean_of(const StepWindow& window) {
  return window.sums[0] / static_cast<double>(window.samples);
}

std::vector<Index> percent_loads(const StepWindow& counts) {
  std::vector<Index> percents;
  for (const double load : relative_loads(counts)) percents.push_back(std::lround(100 * load));
  return percents;
}

Index largest_percent_load(const StepWindow& counts) {
  return std::ranges::max(percent_loads(counts));
}

Json heat_maps(const History& history) {
  Index experts = 0;
  for (const auto& [layer, counts] : history.expert_counts)
    experts += std::ssize(counts.windows()[0].sums);
  Json layers = Json::array();
  for (const auto& [layer, counts] : history.expert_counts) {
    const std::vector<StepWindow> columns =
        coarsened(counts.windows(), std::max<Index>(kMostHeatMapCells / experts, 1));
    layers.push_back({{"layer", layer},
                      {"busiest", windows_as_json(counts.windows(), largest_percent_load)},
                      {"experts", windows_as_json(columns, percent_loads)}});
  }
  return layers;
}

}  // namespace

std::vector<double> relative_loads(const StepWindow& counts) {
  std::vector<double> loads = counts.sums;
  const double total = std::max(std::accumulate(loads.begin(), loads.end(), 0.0), 1.0);
  for (double& load : loads) load *= static_cast<double>(loads.size()) / total;
  return loads;
}

Json chart_data(const History& history, bool with_layers) {
  Json curves = Json::object();
  for (const auto& [name, series] : history.series)
    curves[name] = windows_as_json(series.windows(), mean_of);
  return {{"steps", history.steps},
          {"curves", std::move(curves)},
          {"layers", with_layers ? heat_maps(history) : Json::array()}};
}

}  // namespace turnout
