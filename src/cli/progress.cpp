#include "cli/progress.h"

#include <unistd.h>

#include "comm/launcher.h"
#include "io/text.h"

namespace turnout::cli {
namespace {

// What is left unfinished on the line where a bar would go. A bar may replace a step's line, which
// the next step writes again.
enum class OpenLine : std::uint8_t { none, step, text };

OpenLine open_line = OpenLine::none;
ProgressDisplay* bar_display = nullptr;

// A closed pipe or a full log must not end a run, so failures are ignored.
void write_and_flush(std::FILE* stream, std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

// mpirun gives its ranks a terminal even when its own output is a log.
bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)) == 1 && !find_launch(); }

void draw_bar(std::string_view text) {
  if (open_line == OpenLine::text) return;
  if (is_terminal(stderr)) open_line = OpenLine::none;
  write_and_flush(stderr, text);
}

}  // namespace

ProgressBars::ProgressBars() {
  if (const auto launch = find_launch(); launch && launch->rank > 0) return;
  ProgressDisplay::Output output{draw_bar};
  if (is_terminal(stderr)) output.columns = terminal_columns;
  bar_display = &display_.emplace(std::move(output));
}

ProgressBars::~ProgressBars() { bar_display = nullptr; }

void write_text(std::FILE* stream, std::string_view text) {
  if (text.empty()) return;
  // Any stream counts, because what goes into a pipe may come out on the terminal, as from `tee`.
  if (bar_display != nullptr) bar_display->erase();
  write_and_flush(stream, text);
  open_line = text.ends_with('\n') ? OpenLine::none : OpenLine::text;
}

Progress::Progress()
    : on_terminal_(is_terminal(stdout)),
      lines_(on_terminal_ ? ProgressLines(0.25) : ProgressLines()) {}

void Progress::show(const StepReport& report) {
  const auto line = lines_.after(report);
  if (!line) return;
  const bool stays_open = on_terminal_ && !line->is_milestone;
  write_text(stdout, (on_terminal_ ? "\r\033[K" : "") + line->text + (stays_open ? "" : "\n"));
  open_line = stays_open ? OpenLine::step : OpenLine::none;
}

void Progress::say(LogLevel level, std::string_view message) {
  end_line();
  write_text(level == LogLevel::warning ? stderr : stdout,
             printable(with_level(level, message)) + "\n");
}

void Progress::end_line() const {
  if (!on_terminal_ || open_line != OpenLine::step) return;
  write_text(stdout, "\n");
  open_line = OpenLine::none;
}

}  // namespace turnout::cli
