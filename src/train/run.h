#pragma once

#include "core/clock.h"
#include "data/dataset.h"
#include "planner/fit.h"
#include "run/run_folder.h"

namespace turnout {

/// A rank's part of a run that is ready for its next step. Its functions are collective.
struct Run {
  std::unique_ptr<RunFolder> folder;
  Options options;
  RunRecord record;
  ModelSource source;
  Dataset data;
  RunPosition position;
  Resources resources;
  Index worst_case_bytes = 0;
  std::unique_ptr<Engine> engine{};

  /// Checks all the input, and only then starts or resumes what is in `out`. It can be
  /// interrupted. `time_limit` counts from `started_at`.
  static Run open(const Settings& settings, const Notify& notify, Communicator& comm,
                  double started_at = now());

  struct DiskBytes {
    Index checkpoint, result;
  };
  DiskBytes disk_bytes(const Parameters& parameters) const;
  /// The folder of its model or adapter.
  Path result() const { return folder->path() / result_name(source.has_lora()); }

  /// If one of these three cannot write, its error also says what is kept.
  void log(FunctionRef<void(MetricsLog&)> write) const;
  /// With the metrics up to it.
  void save_checkpoint();
  void export_model(const Notify& notify);
};

/// `turnout::train`, on these ranks.
TrainResult train(const Settings& settings, const TrainCallbacks& given, Communicator& comm);
Evaluation evaluate(const Settings& settings, const Notify& notify, Communicator& comm);

}  // namespace turnout
