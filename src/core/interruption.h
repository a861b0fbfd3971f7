#pragma once

#include <functional>
#include <stdexcept>

// Giving up long work that has no steps to stop between: tokenising, hashing, loading, converting.

namespace turnout {

class Interrupted : public std::runtime_error {
 public:
  Interrupted() : std::runtime_error("it was stopped before it had finished") {}
};

/// While this lives, `check_interruption` on its thread asks `is_wanted`, and the scopes around it.
class InterruptionScope {
 public:
  explicit InterruptionScope(std::function<bool()> is_wanted);
  InterruptionScope(const InterruptionScope&) = delete;
  InterruptionScope& operator=(const InterruptionScope&) = delete;
  ~InterruptionScope();

  /// Whether its own function has caused an Interrupted.
  bool has_interrupted() const { return has_interrupted_; }

 private:
  friend void check_interruption();

  std::function<bool()> is_wanted_;
  InterruptionScope* outer_;
  bool has_interrupted_ = false;
};

/// Throws Interrupted if a scope wants that. Outside any scope it does nothing, so that a
/// checkpoint is always finished.
void check_interruption();

}  // namespace turnout
