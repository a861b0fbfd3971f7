#pragma once

#include "train/saver.h"
#include "turnout/turnout.h"

namespace turnout {

/// What ends a run early: the user, the clock, and errors between steps. A rank holds its own news
/// until all ranks agree on it, so that an ordinary step needs no collective for that.
class Stops {
 public:
  Stops(Run& run, const TrainCallbacks& callbacks, const StepTimer& timer, Saver& saver)
      : run_(run), comm_(run.engine->comm()), callbacks_(callbacks), timer_(timer), saver_(saver) {}

  /// Whether all ranks have agreed to stop.
  bool is_stopping() const { return is_stopping_; }
  /// For a stop that all ranks already know of.
  void stop() { is_stopping_ = true; }

  // These are this rank's alone. Asking calls the user's code, and so may throw.
  bool is_asked() const;
  bool must_stop() const { return is_asked() || timer_.is_out_of_time(); }
  /// Runs work that may call the user's code, and holds its error. It does nothing after an error.
  void attempt(FunctionRef<void()> work);
  /// On rank 0, writes to the metrics, and holds the error.
  void log(FunctionRef<void(MetricsLog&)> write);
  /// These two hold a wish to stop: the user's, and the clock's if there is no time for a step.
  void ask_user();
  void ask_clock() { wants_to_stop_ |= timer_.lacks_time_for_a_step(); }
  bool has_news() const { return wants_to_stop_ || failure_ || log_failure_; }

  // The rest are collective.
  /// Whether any rank wants to stop.
  bool any(FunctionRef<bool()> wants_to);
  /// Throws what `attempt` holds on any rank.
  void share_failure();
  /// Throws what `log` holds. Nothing may be saved then, as the metrics would be behind.
  void share_log_failure();
  /// Acts on every rank's news. After the failure of an attempt, it saves and throws.
  void agree();

 private:
  Run& run_;
  Communicator& comm_;
  const TrainCallbacks& callbacks_;
  const StepTimer& timer_;
  Saver& saver_;
  std::exception_ptr failure_, log_failure_;
  bool wants_to_stop_ = false, is_stopping_ = false;
};

}  // namespace turnout
