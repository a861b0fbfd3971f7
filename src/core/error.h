#pragma once

#include <fmt/format.h>

#include <source_location>
#include <stdexcept>
#include <utility>

#include "turnout/error.h"

namespace turnout {

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

/// Checks input. The arguments are evaluated even when the condition holds.
template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) refuse(message, std::forward<Args>(args)...);
}

/// Checks an invariant that only a bug in turnout can break.
inline void expect(bool condition, std::source_location at = std::source_location::current()) {
  if (!condition) {
    throw std::logic_error(fmt::format("internal error at {}:{}", at.file_name(), at.line()));
  }
}

}  // namespace turnout
