#pragma once

#include <functional>
#include <stdexcept>

// Cancels long work that has no steps to stop between: tokenising, hashing, loading, converting.

namespace turnout {

class Interrupted : public std::runtime_error {
 public:
  Interrupted() : std::runtime_error("it was stopped before it had finished") {}
};

/// While this lives, `check_interruption` on the same thread calls `is_wanted`. Scopes nest.
class InterruptionScope {
 public:
  explicit InterruptionScope(std::function<bool()> is_wanted);
  InterruptionScope(const InterruptionScope&) = delete;
  InterruptionScope& operator=(const InterruptionScope&) = delete;
  ~InterruptionScope();

  /// Whether this scope's `is_wanted`, and not another's, has caused an Interrupted.
  bool has_interrupted() const { return has_interrupted_; }

 private:
  friend void check_interruption();

  std::function<bool()> is_wanted_;
  InterruptionScope* outer_;
  bool has_interrupted_ = false;
};

/// Throws Interrupted if any enclosing scope's `is_wanted` returns true. Outside any scope it does
/// nothing, so that a checkpoint is always finished.
void check_interruption();

}  // namespace turnout
