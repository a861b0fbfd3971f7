#pragma once

#include "train/losses.h"
#include "train/saver.h"

namespace turnout {

/// Carries out what DivergenceDetector asks for, and stops a run that has diverged. No checkpoint
/// is published before its weights are judged here. All functions are collective.
class DivergenceChecks {
 public:
  DivergenceChecks(Run& run, const Objective& objective, Saver& saver)
      : run_(run), objective_(objective), saver_(saver) {}

  void require_finite(double value, std::string_view what, Index step);
  /// Whether `judge_high_loss` has anything to do. It does not communicate.
  bool wants_probe() const { return detector().wants_probe(max_rise()); }
  void judge_high_loss(double loss);

  /// Judges the present weights, and returns once they are saved.
  void check_and_save();
  /// Starts saving them. Unless the loss is raised, the verdict is left to `judge_by_next_step`.
  void begin_save();
  /// Call it before the update. The next step's loss is one of the weights that are being saved, so
  /// if that is calm they need no probe.
  void judge_by_next_step(const Losses& next);

 private:
  DivergenceDetector& detector() const { return run_.position.divergence; }
  double max_rise() const { return run_.settings.trainer.max_loss_rise; }
  bool can_probe() const;
  std::optional<double> loss_on_batch_of(Index step);
  std::optional<double> probe_loss_increase();
  bool is_good_with(std::optional<double> loss_increase);
  bool judge_by_probe();
  [[noreturn]] void stop_risen(double loss_increase);
  [[noreturn]] void stop_diverged(Index step, const std::string& symptom);

  Run& run_;
  const Objective& objective_;
  Saver& saver_;
};

}  // namespace turnout
