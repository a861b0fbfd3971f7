#pragma once

#include <span>

#include "io/files.h"
#include "run/metrics/event_file.h"
#include "run/metrics/expert_load.h"
#include "run/metrics/trackers.h"
#include "turnout/turnout.h"

namespace turnout {

/// What a step logs beyond StepReport's named members.
struct StepDetails {
  double z_loss = 0, seconds = 0;
  std::span<const double> mtp_losses;
  std::span<const LayerLoad> loads;
  Index peak_bytes = 0;
  std::vector<Index> rank_parameters, rank_bytes_sent;
  std::optional<double> start_val_loss;
  /// What the objective adds: for the step, for the validation before the first step, and for this
  /// step's.
  NamedMetrics objective{}, start_validation{}, validation{};
};

/// Writes metrics.jsonl, which has one JSON object for each step, with floats that read back
/// exactly. The file is only changed in place, because its descriptor holds the run's lock.
class MetricsLog {
 public:
  static constexpr const char* kFile = "metrics.jsonl";

  explicit MetricsLog(const Path& path) : path_(path), file_(path, OutputFile::Mode::append) {}

  /// Loads the clients that `report_to` names, or refuses. `log` is later told how they fare.
  void load_trackers(const std::vector<std::string>& report_to, const Log& log) {
    trackers_.load(report_to, log);
  }
  /// Sends each later line to TensorBoard's `folder` too, and to the trackers. It must be called
  /// before anything is logged.
  void mirror_to(const Path& folder, Index after_step,
                 const std::map<std::string, std::string>& settings);
  /// Drops later steps and any unfinished line. Returns whether the log now ends with `step`.
  bool keep_up_to(Index step);
  /// Also puts the whole line in `report`.
  void append(StepReport& report, const StepDetails& details);
  void sync() { file_.sync(); }

  /// Whether the line that `keep_up_to` ended with has no validation loss.
  bool lacks_validation() const { return unvalidated_end_ > 0; }
  /// Adds `val_loss` and `others` to that line. If this is cut short, the next `keep_up_to`
  /// restores the line.
  void add_validation(double loss, const NamedMetrics& others);

  const Descriptor& descriptor() const { return file_.descriptor(); }

 private:
  void mirror(const nlohmann::ordered_json& line);

  Path path_;
  OutputFile file_;
  std::optional<EventFile> events_;
  Trackers trackers_;
  Index resumed_step_ = 0;     // The last step that was taken before this process began.
  Index unvalidated_end_ = 0;  // The offset of that step's closing brace if it has no `val_loss`.
};

}  // namespace turnout
