#pragma once

#include <string>

#include "io/files.h"

namespace turnout {

/// Returns what `turnout report` writes: an HTML page about the run in that folder, finished or
/// not. The page holds its own data, style and scripts, and makes no request.
std::string report_page(const Path& run_folder);

}  // namespace turnout
