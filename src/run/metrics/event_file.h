#pragma once

#include "io/json.h"

namespace turnout {

/// A new file of TensorBoard's events in `folder`.
class EventFile {
 public:
  /// TensorBoard then forgets what earlier files have after that step.
  EventFile(const Path& folder, Index after_step);

  /// Each number of a line of metrics.jsonl.
  void append(const Json& metrics);

 private:
  void write_event(Index step, const std::string& body);

  OutputFile file_;
};

}  // namespace turnout
