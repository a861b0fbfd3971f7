#pragma once

#include <array>
#include <cstdint>

// The few MPI calls that turnout makes. They are in a module of their own, which is loaded only
// under a launcher: merely loading an MPI can take half a second, hook the allocator and replace
// signal handlers. No exception or allocation crosses this boundary.

namespace turnout {

/// A strided message of [planes, rows, row_bytes], with strides in bytes.
struct WireView {
  void* data;
  int planes, rows, row_bytes;
  std::int64_t plane_stride, row_stride;
};

/// The calls that return an int return an MPI error code, or 0.
struct MpiCalls {
  using Text = std::array<char, 256>;
  static constexpr int kNoThreads = -1;

  void (*describe_library)(Text& text);
  void (*describe_error)(int code, Text& text);
  /// Starts MPI unless the program has.
  int (*open)(int& rank, int& ranks);
  /// Ends MPI, if `open` started it. Returns false if the other ranks do not follow in time.
  bool (*close)(double seconds);
  void (*abort)(int status);
  int (*begin)(bool is_send, const WireView& view, int peer, int tag, void*& request);
  /// Sets `request` to null when it is done.
  int (*test)(void*& request);
  int (*progress)();
};

constexpr const char* kMpiCallsSymbol = "turnout_mpi_calls_v1";

}  // namespace turnout
