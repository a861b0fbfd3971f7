#pragma once

#include <map>
#include <string>

#include "io/files.h"
#include "report/windows.h"

namespace turnout {

/// A run's metrics.jsonl, downsampled so that its size does not grow with the number of steps.
struct History {
  Index steps = 0;
  double seconds = 0, tokens = 0, peak_bytes = 0;
  /// The metrics that are drawn as curves, by their names in the log. Each sample is one number.
  std::map<std::string, WindowedSeries> series;
  /// The first and the latest value of each of those metrics, as they were logged.
  std::map<std::string, std::pair<double, double>> ends;
  /// The tokens routed in each MoE layer, by the layer's number. Each sample is [experts].
  std::map<Index, WindowedSeries> expert_counts;

  /// Reads the log of a run that is finished or still going. The result always has a "loss".
  static History read(const Path& metrics);
};

}  // namespace turnout
