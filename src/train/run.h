#pragma once

#include "train/dataset.h"
#include "train/engine.h"
#include "train/run_folder.h"

namespace turnout {

/// A run that is ready for its next step.
struct Run {
  std::unique_ptr<RunFolder> folder;
  Options options;
  RunRecord record;
  ModelSource source;
  Dataset data;
  RunPosition position;
  std::unique_ptr<Engine> engine;

  /// Checks all the input, and only then starts or resumes what is in `out`.
  static Run open(const Settings& settings, const Notify& notify);

  /// With the metrics up to it.
  void save_checkpoint() const;
  void export_model() const;
};

}  // namespace turnout
