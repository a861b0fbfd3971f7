#pragma once

#include "data/dataset.h"
#include "hf/source.h"

namespace turnout {

/// For a new adapter: also trains what the base's makers never did. That is a router, unless
/// `lora.targets` is given, and the embedding and head rows of the new tokens that `data` has.
void adapt_untrained_parts(ModelSource& source, const Dataset& data);

}  // namespace turnout
