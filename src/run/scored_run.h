#pragma once

#include <optional>
#include "run/run_record.h"

// What `eval` is to score, and on what. It takes a model and data, or a training command's
// settings.

namespace turnout {

struct ScoringTarget {
  Path path;  // A model's folder or id, or a run's folder.
  /// What was given, with the data that is meant, and with the run's own split of it.
  GivenSettings settings;
  /// If false, all of `val_data` is scored if there is any, and else all of `data`.
  bool splits_data = false;
  /// Set if the data is what this run held out of its own.
  std::optional<RunRecord> source_run{};
};

/// Refuses a training command that has no run. `names` has the names that were given.
ScoringTarget find_scoring_target(const Settings& names, GivenSettings given);

struct SourceRun {
  Path folder;  // Where the record is: a run's folder, or a checkpoint's.
  RunRecord record;
};

/// The run that left this result or checkpoint, if one did.
std::optional<SourceRun> run_that_left(const Path& folder);

/// Fills in from the run that left this folder, if one did. Under a capacity factor the loss
/// depends on `seq_len` and `microbatch`, so they default to the run's. So do `quantize` and
/// `dpo.beta`.
GivenSettings with_settings_of_run(const Path& folder, GivenSettings given);

}  // namespace turnout
