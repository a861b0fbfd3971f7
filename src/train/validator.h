#pragma once

#include "train/divergence_checks.h"
#include "train/stops.h"

namespace turnout {

/// Scores a run's held-out data. All functions that are not const are collective.
class Validator {
 public:
  Validator(Run& run, const Objective& objective, StepTimer& timer, Stops& stops,
            DivergenceChecks& checks)
      : run_(run), objective_(objective), timer_(timer), stops_(stops), checks_(checks) {}

  bool is_due() const;
  /// Validates if that is due. A stop does not wait for it: the resume does it again, and completes
  /// the log.
  std::optional<Losses> validate();
  /// Whether a stop cut one short.
  bool is_owed() const { return is_owed_; }
  /// Stops the run if the loss is not finite, and else remembers it.
  void note(const Losses& losses);

  /// Does the one that the run's last stop cut short, if any.
  void finish_interrupted();
  /// A fine-tune validates before its first step, so that its gain shows. A stop skips that, and
  /// then takes effect after the first step.
  std::optional<Losses> validate_start(const Log& log);
  void log_best(const Log& log);

 private:
  std::optional<Losses> score_held_out(FunctionRef<bool()> give_up);
  std::optional<Losses> validate_unless(FunctionRef<bool()> give_up);
  Communicator& comm() const { return run_.engine->comm(); }

  Run& run_;
  const Objective& objective_;
  StepTimer& timer_;
  Stops& stops_;
  DivergenceChecks& checks_;
  bool is_owed_ = false;
};

/// The objective's metrics, with this before each name.
NamedMetrics prefixed(const std::string& prefix, const std::optional<Losses>& losses);

}  // namespace turnout
