#pragma once

#include "nn/parameter.h"
#include "ops/context.h"

namespace turnout {

/// Fills the rank's master with what a random start has there. No layout changes a value.
void initialize(Context& context, const Parameter& parameter, Index rank, std::uint64_t seed,
                float deviation);

}  // namespace turnout
