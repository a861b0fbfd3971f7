#include "core/interruption.h"

#include <utility>

namespace turnout {
namespace {

thread_local InterruptionScope* innermost_scope = nullptr;

}  // namespace

InterruptionScope::InterruptionScope(std::function<bool()> is_wanted)
    : is_wanted_(std::move(is_wanted)), outer_(std::exchange(innermost_scope, this)) {}

InterruptionScope::~InterruptionScope() { innermost_scope = outer_; }

void check_interruption() {
  for (InterruptionScope* scope = innermost_scope; scope != nullptr; scope = scope->outer_) {
    if (!scope->is_wanted_ || !scope->is_wanted_()) continue;
    scope->has_interrupted_ = true;
    throw Interrupted();
  }
}

}  // namespace turnout
