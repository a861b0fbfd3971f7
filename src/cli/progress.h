#pragma once

#include <string>

#include "turnout/turnout.h"

namespace turnout::cli {

/// Shows a run on standard output: one line that is rewritten on a terminal, and elsewhere a plain
/// line every few seconds.
class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { end_line(); }

  void show(const StepReport& report);
  /// Warnings go to standard error.
  void say(std::string_view message);

 private:
  void end_line();

  bool on_terminal_;
  bool line_is_open_ = false;
  double shown_at_ = 0;
  // Over the steps since the last line.
  double loss_sum_ = 0, seconds_per_token_sum_ = 0, steps_ = 0;
};

}  // namespace turnout::cli
