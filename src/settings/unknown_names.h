#pragma once

#include <span>
#include <string>

#include "io/files.h"

// Refusing what is not a setting, with the best advice that there is.

namespace turnout {

/// `name` is canonical. A sharding pattern counts as a setting.
bool is_setting(const std::string& name);

/// Refuses unless all the names are settings. It advises on the first that is not, and sums up the
/// others, so that a command written for another trainer need not be mended a flag at a time.
void require_settings(std::span<const std::string> names, const std::string& origin);

/// Goes by the file's name.
bool is_yaml(const Path& file);
/// Refuses YAML as a run file, and says what becomes of each of its top-level keys.
[[noreturn]] void refuse_yaml(const Path& file, const std::string& text);

}  // namespace turnout
