#include "io/progress_display.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "io/text.h"

namespace turnout {
namespace {

// In seconds: how long a task is left unshown, and the time between two drawings.
struct Pace {
  double delay, interval;
};
constexpr Pace kTerminalPace{1.5, 0.1}, kLogPace{10, 30};
constexpr std::string_view kEraseLine = "\r\033[K";

// Such as "40% of 3.0 GiB  50.0 MiB/s  0:37 left". The rate is 0 if it is not known.
std::string progress_figures(const ProgressState& state, double rate, double seconds) {
  const bool is_bytes = state.unit == ProgressUnit::bytes;
  const auto amount = [&](Index count) {
    return is_bytes ? format_bytes(count) : std::to_string(count);
  };
  std::string text;
  const Index done = state.total > 0 ? std::min(state.done, state.total) : state.done;
  if (state.total > 0) {
    text = fmt::format("{}% of {}  ", 100 * done / state.total, amount(state.total));
  } else if (done > 0) {
    text = amount(done) + "  ";
  }
  if (rate > 0)
    text += (is_bytes ? amount(static_cast<Index>(rate)) : format_figure(rate)) + "/s  ";
  if (rate <= 0 || state.total <= 0) return text + format_duration(seconds) + " so far";
  return text + format_duration(static_cast<double>(state.total - done) / rate) + " left";
}

// No character takes more columns than bytes, so this fits in as many columns.
std::string within_bytes(std::string text, Index most) {
  if (std::ssize(text) <= most) return text;
  Index end = std::max<Index>(most, 0);
  while (end > 0 && (text[end] & 0xc0) == 0x80) --end;
  return text.erase(end);
}

}  // namespace

ProgressDisplay::ProgressDisplay(Output output)
    : output_(std::move(output)), scope_([this](const ProgressState& state) { update(state); }) {}

void ProgressDisplay::erase() {
  if (!std::exchange(is_drawn_, false)) return;
  output_.write(kEraseLine);
  due_at_ = 0;
}

void ProgressDisplay::update(const ProgressState& state) {
  const double time = output_.clock();
  const Pace pace = output_.columns ? kTerminalPace : kLogPace;
  const auto is_long = [&](const Task& task) { return time - task.began_at >= pace.delay; };
  auto task = std::ranges::find(tasks_, &state, &Task::state);
  if (task == tasks_.end()) task = tasks_.insert(task, {&state, time});
  if (state.has_ended) {
    if (is_long(*task)) erase();
    tasks_.erase(task);
    return;
  }
  if (task->first_done == 0) *task = {&state, task->began_at, time, state.done};

  const auto shown = std::find_if(tasks_.rbegin(), tasks_.rend(), is_long);
  if (shown == tasks_.rend() || time < due_at_) return;
  due_at_ = time + pace.interval;
  is_drawn_ = output_.columns != nullptr;
  const std::string line = describe(*shown, time);
  output_.write(is_drawn_ ? std::string(kEraseLine) + line : line + "\n");
}

std::string ProgressDisplay::describe(const Task& task, double time) const {
  const ProgressState& state = *task.state;
  const bool has_moved_on = state.done > task.first_done && time > task.first_at;
  const double rate =
      has_moved_on ? static_cast<double>(state.done - task.first_done) / (time - task.first_at)
                   : static_cast<double>(state.done) / (time - task.began_at);
  const std::string figures = progress_figures(state, rate, time - task.began_at);
  std::string name = state.task;
  if (const ProgressState& outer = *tasks_.front().state;
      &outer != &state && outer.unit == ProgressUnit::items && outer.total > 1) {
    name = fmt::format("({}/{}) {}", std::min(outer.done + 1, outer.total), outer.total, name);
  }
  name = printable(name);
  std::ranges::replace_if(name, [](unsigned char letter) { return letter < ' '; }, '?');
  if (!output_.columns) return fmt::format("{}: {}", name, figures);

  // A line that wraps could not be rewritten. So the name is cut to fit, and a narrow terminal gets
  // only the figures.
  constexpr Index kCells = 12, kShortestName = 12, kNarrowestWithCells = 72;
  const Index width = output_.columns() - 1;
  std::string rest = "  " + figures;
  if (state.total > 0 && width >= kNarrowestWithCells) {
    const Index full = std::clamp<Index>(kCells * state.done / state.total, 0, kCells);
    rest = fmt::format("  [{:<{}}] {}", std::string(full, '#'), kCells, figures);
  }
  name = within_bytes(name, std::max(width - std::ssize(rest), kShortestName));
  return within_bytes(name + rest, width);
}

int terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace turnout
