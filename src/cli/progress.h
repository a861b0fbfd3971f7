#pragma once

#include <string>

#include "core/log.h"
#include "train/progress_lines.h"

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
  void say(LogLevel level, std::string_view message);
  Log log() {
    return Log([this](LogLevel level, std::string_view message) { say(level, message); });
  }

 private:
  void end_line();

  bool on_terminal_;
  ProgressLines lines_;
  bool line_is_open_ = false;
};

}  // namespace turnout::cli
