#pragma once

#include "model/config.h"
#include "train/options.h"

// From settings to a layout. What cannot work is refused, with the nearest values that can.

namespace turnout {

/// The ranks that the settings need at least.
Index fewest_ranks(const Options& options);

/// With `overlap` off.
Layout arrange(const Options& options, const ModelConfig& config, Index ranks);

/// How many each rank takes in a training step.
Index count_microbatches(const Options& options, const Layout& layout);

}  // namespace turnout
