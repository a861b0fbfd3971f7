#pragma once

#include "io/files.h"

namespace turnout {

/// Refuses TOML that toml++ must not be given. That bounds neither how much it builds nor how deep
/// dotted keys go, and its test for white space is undefined on letters such as é.
void screen_toml(std::string_view text, const Path& source);

}  // namespace turnout
