#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/integers.h"

// Words and figures for messages.

namespace turnout {

std::string lowercase(std::string_view text);

/// With ? for each control character but tabs and line ends, so that no name or text from a file
/// can command a terminal.
std::string printable(std::string_view text);

/// The candidate that `word` is most likely a slip for, if any is close.
std::optional<std::string_view> nearest_word(std::string_view word,
                                             std::span<const std::string_view> candidates);

/// For example "1.5 GiB".
std::string format_bytes(Index bytes);

/// For example "1:05" or "2:00:30".
std::string format_duration(double seconds);

}  // namespace turnout
