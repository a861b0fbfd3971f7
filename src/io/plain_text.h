#pragma once

#include <string_view>

#include "io/files.h"

namespace turnout {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";  // In UTF-8.

/// Refuses bytes that are plainly not 8-bit text. `offset` is where in the file they are.
void require_plain_text(std::string_view bytes, const Path& source, Index offset = 0);

}  // namespace turnout
