#include "cli/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>

#include "comm/launcher.h"
#include "io/text.h"

namespace turnout::cli {
namespace {

// A closed pipe or a full log must not end a run, so failures are ignored.
void write(std::FILE* stream, const std::string& text) {
  std::fputs(text.c_str(), stream);
  std::fflush(stream);
}

}  // namespace

// mpirun gives its ranks a terminal even when its own output is a log.
Progress::Progress()
    : on_terminal_(isatty(STDOUT_FILENO) == 1 && !find_launch()),
      lines_(on_terminal_ ? ProgressLines(0.25) : ProgressLines()) {}

void Progress::show(const StepReport& report) {
  const auto line = lines_.after(report);
  if (!line) return;
  line_is_open_ = on_terminal_ && !line->is_milestone;
  write(stdout, (on_terminal_ ? "\r\033[K" : "") + line->text + (line_is_open_ ? "" : "\n"));
}

void Progress::say(LogLevel level, std::string_view message) {
  end_line();
  write(level == LogLevel::warning ? stderr : stdout, printable(with_level(level, message)) + "\n");
}

void Progress::end_line() {
  if (line_is_open_) write(stdout, "\n");
  line_is_open_ = false;
}

}  // namespace turnout::cli
