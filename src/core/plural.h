#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "core/integers.h"

namespace turnout {

/// A count with its noun, as "1 row" or "2 rows". `irregular` is for a plural such as "axes".
inline std::string plural(Index count, std::string_view noun, std::string_view irregular = {}) {
  if (count != 1 && !irregular.empty()) return fmt::format("{} {}", count, irregular);
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace turnout
