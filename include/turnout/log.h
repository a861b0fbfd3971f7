#pragma once

#include <cstdint>

namespace turnout {

/// Errors have no level, because they are exceptions.
enum class LogLevel : std::uint8_t { info, warning };

}  // namespace turnout
