#pragma once

#include <deque>

#include "comm/communicator.h"
#include "io/files.h"

namespace turnout {

/// The latest few steps of every rank, for Perfetto or chrome://tracing.
class Trace {
 public:
  /// Collective: the ranks' clocks are aligned here.
  explicit Trace(Communicator& comm);

  /// Drops what happened since the last step, such as validation and saving.
  void begin_step();
  void end_step();
  /// Collective. Does nothing if there was no step.
  void write(const Path& file) const;

 private:
  std::string own_events() const;

  Communicator& comm_;
  double origin_;
  std::deque<std::vector<Timeline::Event>> steps_;
};

}  // namespace turnout
