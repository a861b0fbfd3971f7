#pragma once

#include <deque>

#include "comm/communicator.h"
#include "io/files.h"

namespace turnout {

/// The latest few steps of every rank, for Perfetto or chrome://tracing.
class Trace {
 public:
  /// Where the `trace` setting puts it. Refuses a place where it would replace anything but a
  /// trace.
  static Path file_for(const std::string& setting, const Path& out);

  /// Collective: the ranks' clocks are aligned here.
  explicit Trace(Communicator& comm);

  /// Drops what happened since the last step, such as validation and saving.
  void begin_step();
  void end_step();
  bool is_empty() const { return steps_.empty(); }
  /// Collective.
  void write(const Path& file) const;

 private:
  std::string own_events() const;

  Communicator& comm_;
  double origin_;
  std::deque<std::vector<Timeline::Span>> steps_;
};

}  // namespace turnout
