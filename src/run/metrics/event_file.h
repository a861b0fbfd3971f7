#pragma once

#include "run/metrics/scalars.h"

namespace turnout {

/// Writes scalars for TensorBoard, into a new event file in `folder`.
class EventFile {
 public:
  /// Marks a restart, so that TensorBoard drops what earlier files hold beyond `after_step`.
  EventFile(const Path& folder, Index after_step);

  void append(const StepScalars& scalars);

 private:
  void write_event(Index step, const std::string& body);

  OutputFile file_;
};

}  // namespace turnout
