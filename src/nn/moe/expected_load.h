#pragma once

#include "nn/moe/token_dispatcher.h"
#include "ops/routing_options.h"

// What a layer's exchange will bring the rank at `position` of `ranks`, if each has `tokens`.

namespace turnout {

/// With every expert equally likely.
TokenLoad balanced_load(const ExpertSplit& split, const RoutingOptions& gate, Dispatcher dispatcher,
                        Index ranks, Index position, Index tokens);

/// No routing exceeds any of its three counts.
TokenLoad worst_load(const ExpertSplit& split, const RoutingOptions& gate, Dispatcher dispatcher,
                     Index ranks, Index position, Index tokens);

}  // namespace turnout
