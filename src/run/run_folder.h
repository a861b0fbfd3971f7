#pragma once

#include <optional>

#include "run/checkpoints.h"
#include "run/metrics/metrics_log.h"
#include "run/results.h"

namespace turnout {

/// A run's `out`, locked for as long as this lives. Nothing finished in it changes before `begin`,
/// and a folder that was created for a run that never began is removed again.
class RunFolder {
 public:
  /// Collective. Refuses a folder that is in use, that not all ranks see, or where a run would
  /// overwrite what is not its own.
  RunFolder(const Path& path, Log log, Communicator& comm);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  const Path& path() const { return path_; }
  Index free_bytes() const;
  const Checkpoints& checkpoints() const { return checkpoints_; }
  /// Only rank 0 has the log. Its open file also holds the run's lock.
  MetricsLog& metrics() { return *metrics_; }
  /// The latest intact checkpoint.
  const std::optional<Checkpoint>& resumed() const { return resumed_; }
  /// The record of the run that is here, if that took a step.
  const std::optional<RunRecord>& record() const { return record_; }

  /// For rank 0. Stores the record, and drops whatever came after `step`.
  void begin(const RunRecord& record, Index step);

 private:
  struct CreatedPaths {
    ~CreatedPaths();
    std::vector<Path> innermost_first;
  };

  void refuse_foreign_entries() const;
  void create_and_lock();
  void recover() const;
  void read_record();

  Path path_;
  Log log_;
  Checkpoints checkpoints_;
  Descriptor folder_lock_;
  std::optional<MetricsLog> metrics_;
  std::optional<Checkpoint> resumed_;
  std::optional<RunRecord> record_;
  CreatedPaths created_;
};

}  // namespace turnout
