#pragma once

#include <optional>
#include <string>

#include "turnout/turnout.h"

namespace turnout {

/// Words a run's progress, for the program and for Python. A line has the mean loss and speed since
/// the line before, and in DPO the mean accuracy.
class ProgressLines {
 public:
  struct Line {
    std::string text;
    bool is_milestone;  // The first step, the last, or one that validates.
  };

  explicit ProgressLines(double seconds_apart = 5) : seconds_apart_(seconds_apart) {}

  /// A line for each milestone, and for other steps when one is due.
  std::optional<Line> after(const StepReport& report);

 private:
  double seconds_apart_;
  double shown_at_ = 0;
  double loss_sum_ = 0, accuracy_sum_ = 0, seconds_per_token_sum_ = 0, steps_ = 0;
};

}  // namespace turnout
