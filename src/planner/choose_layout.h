#pragma once

#include "hf/config/hf_config.h"
#include "settings/given.h"

// From settings to a layout.

namespace turnout {

/// The ranks that the settings need at least.
Index fewest_ranks(const Options& options);

/// With `overlap` off. What cannot work is refused, with the nearest settings that can. Only
/// training has a batch to divide.
Layout arrange(const Options& options, const ModelConfig& config, Index ranks, bool trains);

}  // namespace turnout
