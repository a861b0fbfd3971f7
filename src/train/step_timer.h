#pragma once

#include "core/clock.h"
#include "train/run.h"

namespace turnout {

/// How long a rank's work has been taking, and what follows for the rest of the run.
class StepTimer {
 public:
  /// `started_at` is when `time_limit` began to count.
  StepTimer(const Run& run, double started_at) : run_(run), started_at_(started_at) {}

  void note_step(double seconds);
  void note_validation(double seconds) { validation_seconds_ = seconds; }
  /// These two are for a save in the background.
  void note_save_begun();
  void note_save_ended(double seconds);

  bool is_time_to_save(Index step) const;
  /// Whether going on, or taking another step, might leave too little time for the end of any
  /// write that is under way, another whole checkpoint, and the model.
  bool is_out_of_time() const { return lacks_time_for(0); }
  bool lacks_time_for_a_step() const { return lacks_time_for(step_seconds_); }
  double seconds_left() const;

 private:
  bool lacks_time_for(double work_seconds) const;

  const Run& run_;
  double started_at_, saved_at_ = now();  // The latter is when the last save began.
  bool is_saving_ = false;
  double step_seconds_ = 0, validation_seconds_ = 0, save_seconds_ = 0;  // 0 until one is timed.
};

}  // namespace turnout
