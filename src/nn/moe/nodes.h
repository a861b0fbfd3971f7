#pragma once

#include "schedule/node.h"

// A feed-forward branch is four or five nodes, cut where expert parallelism communicates, so that
// another micro-batch can compute during each all-to-all.

namespace turnout {

/// The norm and the router. Forward, it sends each rank its token counts.
inline constexpr NodeType kRouteNode{.name = "route",
                                     .reads_weights_forward = true,
                                     .reads_weights_backward = true,
                                     .defers_weight_gradient = true,
                                     .writes_gradients_with_input = true,
                                     .is_recomputed = true,
                                     .forward = {.starts = true},
                                     .backward = {.waits = true},
                                     .sends_only_counts = true,
                                     .fsdp_buffer = 2};

/// Sends tokens to their experts' ranks, and backward returns their gradients.
inline constexpr NodeType kDispatchNode{
    .name = "dispatch",
    .is_recomputed = true,
    .forward = {.waits = true, .starts = true, .feeds_experts = true},
    .backward = {.starts = true}};

/// The grouped GEMMs. Its backward action recomputes any pre-activations that were not saved, so
/// activation checkpointing need not run it again.
inline constexpr NodeType kExpertsNode{.name = "experts",
                                       .reads_weights_forward = true,
                                       .reads_weights_backward = true,
                                       .defers_weight_gradient = true,
                                       .forward = {.waits = true, .starts = true},
                                       .backward = {.waits = true},
                                       .is_compute_bound = true,
                                       .fsdp_buffer = 3};

/// Adds the experts' outputs to the residual stream, and backward sends them its gradient.
inline constexpr NodeType kCombineNode{.name = "combine",
                                       .forward = {.waits = true},
                                       .backward = {.starts = true, .feeds_experts = true}};

/// Only where something follows the experts' sum: a latent projection, or norms.
inline constexpr NodeType kOutputNode{.name = "output",
                                      .reads_weights_forward = true,
                                      .reads_weights_backward = true,
                                      .defers_weight_gradient = true,
                                      .writes_gradients_with_input = true};

}  // namespace turnout
