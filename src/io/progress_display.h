#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/clock.h"
#include "core/progress.h"

namespace turnout {

/// Draws the ProgressBars of its thread for as long as it lives. A terminal gets one line, which is
/// rewritten and in the end erased, and a log gets a plain line now and then. Short work gets
/// nothing. Of nested bars, the innermost that has lasted long enough is drawn, after the
/// number of the item that the outermost is at.
class ProgressDisplay {
 public:
  struct Output {
    std::function<void(std::string_view)> write;  // It must not throw.
    std::function<int()> columns{};               // A terminal's width. A log has none.
    std::function<double()> clock = now;
  };

  explicit ProgressDisplay(Output output);

  /// Makes way for other output. The bar comes back with its next update.
  void erase();

 private:
  struct Task {
    const ProgressState* state;
    double began_at;
    // The rate is measured from the first progress, which leaves out start-up and resumed work.
    double first_at = 0;
    std::int64_t first_done = 0;
  };

  void update(const ProgressState& state);
  std::string describe(const Task& task, double time) const;

  Output output_;
  std::vector<Task> tasks_;  // The outermost is first.
  double due_at_ = 0;
  bool is_drawn_ = false;
  ProgressScope scope_;
};

/// The width of the terminal that standard error is, or 80 if that does not tell.
int terminal_columns();

}  // namespace turnout
