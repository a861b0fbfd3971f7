#pragma once

#include <optional>

#include "train/checkpoints.h"
#include "train/metrics_log.h"

namespace turnout {

/// A run's `out`, locked for as long as this lives. Nothing in it changes before `begin`, and a
/// folder that was created for a run that never began is removed again.
class RunFolder {
 public:
  /// Refuses a folder that is in use, or where a run would overwrite what is not its own.
  RunFolder(const Path& path, Notify notify);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  const Path& path() const { return path_; }
  Path model() const { return path_ / "model"; }
  const Checkpoints& checkpoints() const { return checkpoints_; }
  MetricsLog& metrics() { return *metrics_; }
  /// The latest intact checkpoint.
  const std::optional<Checkpoint>& resumed() const { return resumed_; }
  /// Of the run that is here, if it took a step.
  const std::optional<RunRecord>& record() const { return record_; }

  /// Stores the record, and drops whatever came after `step`.
  void begin(const RunRecord& record, Index step);

 private:
  struct CreatedPaths {
    ~CreatedPaths();
    std::vector<Path> innermost_first;
  };

  void refuse_foreign_entries() const;
  void create_and_lock();

  Path path_;
  Notify notify_;
  Checkpoints checkpoints_;
  Descriptor folder_lock_;
  std::optional<MetricsLog> metrics_;
  std::optional<Checkpoint> resumed_;
  std::optional<RunRecord> record_;
  CreatedPaths created_;
};

}  // namespace turnout
