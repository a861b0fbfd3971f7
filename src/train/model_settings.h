#pragma once

#include "data/dataset.h"
#include "hf/source.h"
#include "settings/given.h"

namespace turnout {

/// Lays the settings of the router, of prediction layers, of LoRA and of freezing over the model,
/// and refuses those that do not go together. What the model decides becomes their default.
void apply_model_settings(ModelSource& source, Options& options);

/// For a new adapter: also trains what the base's makers never did. That is a router, unless
/// `lora.targets` is given, and the rows of the tokens that `data` has.
void adapt_untrained_parts(ModelSource& source, const Options& options, const Dataset& data);

}  // namespace turnout
