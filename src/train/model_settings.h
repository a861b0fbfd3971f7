#pragma once

#include "model/files/source.h"
#include "train/options.h"

namespace turnout {

/// Lays the settings of the router, of prediction layers, of LoRA and of freezing over the model,
/// and refuses those that do not go together. What the model decides becomes their default.
void apply_model_settings(ModelSource& source, Options& options);

}  // namespace turnout
