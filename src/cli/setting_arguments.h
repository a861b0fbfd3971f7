#pragma once

#include <string>
#include <vector>

#include "turnout/turnout.h"

namespace turnout::cli {

/// Reads `[RUN.toml] [--key=value | --key value...]...`. Flags win over the file.
Settings settings_from(const std::vector<std::string>& arguments);

/// Lets the first word be the model's folder, as it is for generate.
std::vector<std::string> with_folder_as_model(std::vector<std::string> arguments);

/// Every setting with its help and default, for --help.
std::string describe_settings();

}  // namespace turnout::cli
