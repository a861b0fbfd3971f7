#pragma once

#include "io/json.h"

namespace turnout {

/// Writes scalars for TensorBoard, into a new event file in `folder`.
class EventFile {
 public:
  /// Marks a restart, so that TensorBoard drops what earlier files hold beyond `after_step`.
  EventFile(const Path& folder, Index after_step);

  /// Writes each number in a line of metrics.jsonl as a scalar at that line's step. Of the lists
  /// by layer, `worst_load` and `dead_experts` are written as their maximum.
  void append(const nlohmann::ordered_json& metrics);

 private:
  void write_event(Index step, const std::string& body);

  OutputFile file_;
};

}  // namespace turnout
