#pragma once

#include "hf/config/hf_config.h"

// The models that need no file.

namespace turnout {

bool is_preset(std::string_view name);
HfConfig preset_config(std::string_view name);

}  // namespace turnout
