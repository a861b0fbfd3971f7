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
  std::optional<ReferenceScores> reference{};  // For DPO. It is whole once a step has been taken.

  /// Checks all the input, and only then starts or resumes what is in `out`. It can be
  /// interrupted. `time_limit` counts from `started_at`.
  static Run open(const Settings& settings, const Log& log, Communicator& comm,
                  double started_at = now());

  struct DiskBytes {
    Index checkpoint, result, best;  // `best` is 0 if the run does not validate.
  };
  DiskBytes disk_bytes(const Parameters& parameters) const;
  /// The folder of its model or adapter.
  Path result() const { return folder->path() / result_name(source.has_lora()); }
  Path best() const { return folder->path() / kBestName; }
  bool stops_early() const { return position.validation.ends_run(settings.trainer.patience); }
  bool is_over() const { return position.step == settings.trainer.steps || stops_early(); }
  /// Whether the present weights have validated lower than any before them.
  bool has_new_best() const {
    return position.step > 0 && position.validation.best_step == position.step;
  }

  /// If `write` fails on every rank, the error also says which checkpoint a resume starts from.
  void with_resume_hint(FunctionRef<void()> write) const;
  /// The present state. It borrows this.
  CheckpointContents checkpoint_contents();
  /// Saves it, and then prunes. It syncs the metrics first, so that they are never behind a
  /// checkpoint. It may run beside training, on a communicator for the background, as long as
  /// nothing else uses `source`'s weights. `last_good_step` is as in `Checkpoints::save`.
  void write_checkpoint(Communicator& comm, const CheckpointContents& contents,
                        FunctionRef<Index()> last_good_step);

  // These give that hint themselves.
  void write_metrics(FunctionRef<void(MetricsLog&)> write) const;
  void export_model(const Log& log);
  /// Call it if `has_new_best`.
  void export_best(const Log& log);
  void save_reference() const;
};

/// `turnout::train`, on these ranks.
TrainResult train(const Settings& settings, const TrainCallbacks& given, Communicator& comm);

}  // namespace turnout
