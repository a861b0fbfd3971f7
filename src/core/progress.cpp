#include "core/progress.h"

#include <utility>

namespace turnout {
namespace {

thread_local ProgressScope* innermost_progress = nullptr;

}  // namespace

ProgressScope::ProgressScope(std::function<void(const ProgressState&)> show)
    : show_(std::move(show)), outer_(std::exchange(innermost_progress, this)) {}

ProgressScope::~ProgressScope() { innermost_progress = outer_; }

ProgressBar::ProgressBar(std::string task, std::int64_t total, ProgressUnit unit)
    : state_{std::move(task), 0, total, unit} {
  show();
}

ProgressBar::~ProgressBar() {
  state_.has_ended = true;
  show();
}

void ProgressBar::set(std::int64_t done, std::int64_t total) {
  state_.done = done;
  state_.total = total;
  show();
}

void ProgressBar::show() const {
  if (innermost_progress != nullptr && innermost_progress->show_) innermost_progress->show_(state_);
}

}  // namespace turnout
