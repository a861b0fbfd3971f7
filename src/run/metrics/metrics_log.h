#pragma once

#include <span>

#include "io/files.h"
#include "run/metrics/event_file.h"
#include "run/metrics/expert_load.h"
#include "turnout/turnout.h"

namespace turnout {

/// What is logged beyond a step's report.
struct StepDetails {
  double z_loss = 0, seconds = 0;
  std::span<const double> mtp_losses;
  std::span<const LayerLoad> loads;
  Index peak_bytes = 0;
  std::vector<Index> rank_parameters, rank_bytes_sent;
  std::optional<double> start_val_loss;
};

/// metrics.jsonl: one line for each step, with floats that read back exactly.
class MetricsLog {
 public:
  static constexpr const char* kFile = "metrics.jsonl";

  explicit MetricsLog(const Path& path) : path_(path), file_(path, OutputFile::Mode::append) {}

  /// From now on, each line also goes to TensorBoard.
  void mirror_to(const Path& folder, Index after_step);
  /// Drops later steps and any unfinished line. Returns whether the log now ends with `step`.
  bool keep_up_to(Index step);
  void append(const StepReport& report, const StepDetails& details);
  void sync() { file_.sync(); }

  /// Whether the line that `keep_up_to` ended with has no validation loss.
  bool lacks_validation() const { return unvalidated_end_ > 0; }
  void add_validation(double loss);

  const Descriptor& descriptor() const { return file_.descriptor(); }

 private:
  Path path_;
  OutputFile file_;
  std::optional<EventFile> events_;
  Index first_step_ = 0;       // Taken before this process.
  Index unvalidated_end_ = 0;  // The offset of that line's closing brace.
};

}  // namespace turnout
