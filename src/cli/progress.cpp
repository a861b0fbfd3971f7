#include "cli/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>

#include "comm/launcher.h"
#include "core/clock.h"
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
Progress::Progress() : on_terminal_(isatty(STDOUT_FILENO) == 1 && !find_launch()) {}

void Progress::show(const StepReport& report) {
  loss_sum_ += report.loss;
  seconds_per_token_sum_ += 1 / report.tokens_per_s;
  ++steps_;
  const bool stays = report.val_loss || report.step == report.steps || shown_at_ == 0;
  if (!stays && now() - shown_at_ < (on_terminal_ ? 0.25 : 5)) return;

  std::string line = fmt::format("step {}/{}  loss {:.4f}  {:.0f} tokens/s  {} left", report.step,
                                 report.steps, loss_sum_ / steps_, steps_ / seconds_per_token_sum_,
                                 format_duration(report.seconds_left));
  if (report.val_loss) line += fmt::format("  val_loss {:.4f}", *report.val_loss);
  line_is_open_ = on_terminal_ && !stays;
  write(stdout, (on_terminal_ ? "\r\033[K" : "") + line + (line_is_open_ ? "" : "\n"));
  shown_at_ = now();
  loss_sum_ = seconds_per_token_sum_ = steps_ = 0;
}

void Progress::say(std::string_view message) {
  end_line();
  write(message.starts_with("warning") ? stderr : stdout, fmt::format("{}\n", message));
}

void Progress::end_line() {
  if (line_is_open_) write(stdout, "\n");
  line_is_open_ = false;
}

}  // namespace turnout::cli
