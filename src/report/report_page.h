#pragma once

#include <string>

#include "io/files.h"

namespace turnout {

/// What `turnout report` writes: one HTML page about the run in that folder, finished or not.
std::string report_page(const Path& run_folder);

}  // namespace turnout
