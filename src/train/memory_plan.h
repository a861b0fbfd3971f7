#pragma once

#include "train/engine.h"

namespace turnout {

/// What an engine needs for passes of this many sequences, each of `options.positions` tokens.
/// It is found by running the model on `Device::none`, so it cannot drift from what a run takes.
MemoryUse plan_memory(const ModelConfig& config, const EngineOptions& options, Index sequences);

/// Refuses a plan above `limit`, or above what the machine has if that is kUnset.
void require_fit(const MemoryUse& plan, Index limit);

}  // namespace turnout
