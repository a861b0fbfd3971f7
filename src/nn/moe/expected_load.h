#pragma once

#include "nn/moe/token_dispatcher.h"
#include "ops/routing_options.h"

// What a layer's exchange will bring the rank at `position` of `ranks`, if each has `tokens`.

namespace turnout {

/// The expected load if every expert is equally likely.
TokenLoad balanced_load(const ExpertSplit& split, const RoutingOptions& routing,
                        Dispatcher dispatcher, Index ranks, Index position, Index tokens);

/// An upper bound: no routing exceeds any of its three counts.
TokenLoad worst_load(const ExpertSplit& split, const RoutingOptions& routing, Dispatcher dispatcher,
                     Index ranks, Index position, Index tokens);

}  // namespace turnout
