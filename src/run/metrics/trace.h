#pragma once

#include <deque>

#include "comm/communicator.h"
#include "io/files.h"

namespace turnout {

/// Records the latest few steps of every rank, and writes them in the Trace Event Format, which
/// Perfetto and chrome://tracing open.
class Trace {
 public:
  /// Returns the file that the `trace` setting names. Refuses a place where it would replace
  /// anything but a trace.
  static Path file_for(const std::string& setting, const Path& out);

  /// Every rank must call this together: their clocks are aligned at a barrier.
  explicit Trace(Communicator& comm);

  /// Drops what happened since the last step, such as validation and saving.
  void begin_step();
  void end_step();
  bool is_empty() const { return steps_.empty(); }
  /// Every rank must call this together: rank 0 gathers their events and writes the file.
  void write(const Path& file) const;

 private:
  Communicator& comm_;
  double origin_;
  std::deque<std::vector<Timeline::Span>> steps_;
};

}  // namespace turnout
