#pragma once

#include <optional>

#include "hf/config/hf_config.h"

// The models that need no file.

namespace turnout {

/// Sizes in place of a preset's. Those that are not set follow from the preset and from these.
struct PresetShape {
  std::optional<Index> hidden{}, layers{}, heads{}, kv_heads{}, experts{}, top_k{}, expert_width{};
};

bool is_preset(std::string_view name);
HfConfig preset_config(std::string_view name, const PresetShape& shape = {});

}  // namespace turnout
