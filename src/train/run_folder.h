#pragma once

#include <optional>

#include "train/checkpoints.h"
#include "train/run_record.h"

namespace turnout {

/// A run's `out`, locked for as long as this lives. Nothing in it changes before `begin`, and a
/// folder that was created for a run that never began is removed again.
class RunFolder {
 public:
  /// Refuses a folder that is in use, or where a run would overwrite what is not its own.
  RunFolder(Path path, Notify notify);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  const Path& path() const { return path_; }
  Path model() const { return path_ / "model"; }
  const Checkpoints& checkpoints() const { return checkpoints_; }
  /// Of the run that is here, if it took a step.
  const std::optional<RunRecord>& record() const { return record_; }

  /// Stores the record, and drops whatever came after `step`.
  void begin(const RunRecord& record, Index step);
  void append_metrics(std::string_view line) { metrics_->write(line); }
  void sync_metrics() { metrics_->sync(); }

 private:
  void refuse_foreign_entries() const;
  void create_and_lock();
  void keep_metrics_lines(Index lines);

  Path path_;
  Notify notify_;
  Checkpoints checkpoints_;
  std::unique_ptr<OutputFile> metrics_;  // It also carries the lock.
  std::optional<RunRecord> record_;
  std::vector<Path> created_;  // Innermost first.
};

}  // namespace turnout
