#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/integers.h"

// Words and figures for messages.

namespace turnout {

std::string lowercase(std::string_view text);

/// The text with ? for each control character but tabs and line ends, so that no name or text from
/// a file can command a terminal.
std::string printable(std::string_view text);

/// The candidate that `word` is most likely a typo for, if any is close.
std::optional<std::string_view> nearest_word(std::string_view word,
                                             std::span<const std::string_view> candidates);

/// Rounded to so many significant digits, and never with an exponent: "0.0123" or "1570".
std::string format_figure(double value, int digits = 3);
/// For example "1.5 GiB".
std::string format_bytes(Index bytes);

/// For example "1:05" or "2:00:30".
std::string format_duration(double seconds);

}  // namespace turnout
