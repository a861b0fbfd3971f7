#pragma once

#include <optional>

#include "run/run_record.h"

// What `eval` is to score, and on what. It takes a model and data, or a training command's
// settings.

namespace turnout {

struct ScoringTarget {
  Path path;  // Of a model, or of a run.
  /// Set if the data is what this run held out of its own.
  std::optional<RunRecord> holder{};
  bool splits_data = false;  // Or all of `val_data` is scored if there is any, and else of `data`.
};

/// Refuses a training command that has no run. Leaves in `options` the data that is meant.
ScoringTarget find_scoring_target(const Settings& settings, Options& options);

/// From the run that left this folder, if one did. A capacity makes the loss depend on both sizes.
void take_settings_of_run(const Path& folder, Options& options);

}  // namespace turnout
