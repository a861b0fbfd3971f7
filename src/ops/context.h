#pragma once

#include <cstdint>

#include "core/arena.h"
#include "ops/backend.h"

namespace turnout {

/// What a kernel does with the values that its output already holds.
enum class Write : std::uint8_t { overwrite, accumulate };

/// A back end with a workspace, for one caller at a time. backend/factory.h makes them.
///
/// In a dry run, operations check their arguments, take the workspace that they would take on this
/// back end, and compute nothing. No result depends on the number of threads.
class Context {
 public:
  Context(std::shared_ptr<Backend> backend, int threads, Mode mode = Mode::real)
      : backend_(std::move(backend)), threads_(threads), mode_(mode), workspace_(new_arena()) {}

  Backend& backend() const { return *backend_; }
  const std::shared_ptr<Backend>& shared_backend() const { return backend_; }
  /// The number of host threads that kernels may use.
  int threads() const { return threads_; }
  void set_threads(int threads) { threads_ = threads; }
  bool is_dry_run() const { return mode_ == Mode::dry_run; }
  /// While decoding there is a row for each sequence. GEMMs then read their weights once, in place,
  /// and no row's result depends on the other rows or their number. Sums take another order.
  bool is_decoding() const { return is_decoding_; }
  void set_decoding(bool is_decoding) { is_decoding_ = is_decoding; }
  Arena& workspace() { return workspace_; }

  /// Makes an arena in device memory, which is a dry run's if this context is.
  Arena new_arena() const { return Arena(backend_->memory(), mode_); }
  Arena new_pinned_arena() const { return Arena(backend_->pinned_memory(), mode_); }
  /// Makes another context on the same back end, with an empty workspace.
  Context in_mode(Mode mode) const { return {backend_, threads_, mode}; }

 private:
  std::shared_ptr<Backend> backend_;
  int threads_;
  Mode mode_;
  bool is_decoding_ = false;
  Arena workspace_;
};

}  // namespace turnout
