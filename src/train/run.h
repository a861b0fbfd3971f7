#pragma once

#include "core/clock.h"
#include "data/sampler.h"
#include "planner/fit.h"
#include "run/run_folder.h"
#include "settings/resolve.h"

namespace turnout {

/// A rank's part of a run that is ready for its next step. Its functions are collective.
struct Run {
  std::unique_ptr<RunFolder> folder;
  std::string out;  // That folder, as the user named it.
  ResolvedSettings settings;
  RunRecord record;
  ModelSource source;
  std::shared_ptr<const Dataset> data;
  Sampler sampler;
  RunPosition position;
  std::optional<Path> trace_file{};
  Resources resources{};
  Index worst_case_bytes = 0;
  std::unique_ptr<Engine> engine{};

  /// Checks all the input, and only then starts or resumes what is in `out`. It can be
  /// interrupted. `time_limit` counts from `started_at`.
  static Run open(const Settings& settings, const Log& log, Communicator& comm,
                  double started_at = now());

  struct DiskBytes {
    Index checkpoint, result;
  };
  DiskBytes disk_bytes(const Parameters& parameters) const;
  /// The folder of its model or adapter.
  Path result() const { return folder->path() / result_name(source.has_lora()); }

  // If one of these three cannot write, its error also says which checkpoint a resume starts from.
  void write_metrics(FunctionRef<void(MetricsLog&)> write) const;
  /// It syncs the metrics first, so that they are never behind a checkpoint.
  void save_checkpoint();
  void export_model(const Log& log);
};

/// `turnout::train` and `turnout::evaluate`, on these ranks.
TrainResult train(const Settings& settings, const TrainCallbacks& given, Communicator& comm);
Evaluation evaluate(const Settings& settings, const Log& given_log, Communicator& comm);

}  // namespace turnout
