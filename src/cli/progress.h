#pragma once

#include <cstdio>
#include <optional>
#include <string>

#include "core/log.h"
#include "io/progress_display.h"
#include "train/progress_lines.h"

namespace turnout::cli {

/// While this lives, rank 0 draws its progress bars on standard error. The program has one.
class ProgressBars {
 public:
  ProgressBars();
  ProgressBars(const ProgressBars&) = delete;
  ProgressBars& operator=(const ProgressBars&) = delete;
  ~ProgressBars();

 private:
  std::optional<ProgressDisplay> display_;
};

/// Writes and flushes. Whatever may be printed during long work goes through this: a bar makes way
/// for it, and stays away while its line is unfinished. A failure only sets the stream's error
/// flag.
void write_text(std::FILE* stream, std::string_view text);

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
  void end_line() const;

  bool on_terminal_;
  ProgressLines lines_;
};

}  // namespace turnout::cli
