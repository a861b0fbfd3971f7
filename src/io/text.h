#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "io/files.h"

namespace turnout {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";  // In UTF-8.

/// Refuses bytes that are plainly not 8-bit text, and says what they seem to be.
/// `offset` is where in the file they are.
void require_plain_text(std::string_view bytes, const Path& source, Index offset = 0);

std::string lowercase(std::string_view text);

/// The candidate that `word` is most likely a slip for, if any is close.
std::optional<std::string_view> nearest_word(std::string_view word,
                                             std::span<const std::string_view> candidates);

/// For example "1.5 GiB".
std::string format_bytes(Index bytes);

/// For example "1:05" or "2:00:30".
std::string format_duration(double seconds);

}  // namespace turnout
