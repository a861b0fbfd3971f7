#pragma once

#include "hf/weights/stored_weights.h"

namespace turnout {

/// Fills all that this rank stores of each quantised parameter, a few rows at a time. It maps or
/// copies the codes that the files have, and quantises any other matrix on the threads of `host`,
/// which is on the CPU. Call `StoredWeights::check` first.
void load_quantized(const StoredWeights& weights, Parameters& parameters, const Context& host);

}  // namespace turnout
