#pragma once

#include <optional>

#include "bindings/python_calls.h"
#include "io/progress_display.h"

namespace turnout::bindings {

/// While this lives, rank 0 draws this thread's progress bars on `sys.stderr`, if `is_wanted`. It
/// must be made with the GIL held.
class PythonBars {
 public:
  PythonBars(PythonCalls& python, bool is_wanted);

  /// For before any callback that may print.
  void erase() {
    if (display_) display_->erase();
  }

 private:
  std::optional<ProgressDisplay> display_;
};

}  // namespace turnout::bindings
