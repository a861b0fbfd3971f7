#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/files.h"

namespace turnout {

struct Point {
  double step, value;
};

/// A run's metrics.jsonl, averaged over equal stretches of steps so that any run is of one size.
struct History {
  /// [stretch][expert], as multiples of the even load.
  using Loads = std::vector<std::vector<double>>;

  Index steps = 0;
  double seconds = 0, tokens = 0, peak_bytes = 0;
  std::map<std::string, std::vector<Point>> series;
  std::map<Index, Loads> loads;  // By layer.

  /// The run may still be going.
  static History read(const Path& metrics);
};

}  // namespace turnout
