#pragma once

#include <string>
#include <vector>

#include "io/files.h"

namespace turnout {

/// Returns what `turnout report` writes: an HTML page about the run in a folder, finished or
/// not, or one that compares several. The page holds its own data, style and scripts, and makes no
/// request.
std::string report_page(const std::vector<Path>& run_folders);

}  // namespace turnout
