#pragma once

#include "kernels/context.h"

// The fused, dropless expert layer. For each token x,
//   out = Σ over its routes of  weight · down[e] · (silu(gate[e] · x) * (up[e] · x)).
// Tokens are gathered while operands are packed, so no sorted copy of them is ever made.

namespace turnout {

/// Routes sorted by expert, then by token. Each becomes a row of the grouped products.
/// A route's number is token · top_k + choice. All are i64.
struct RoutePlan {
  Tensor offsets;    // [experts + 1]
  Tensor row_token;  // [tokens · top_k], defined below offsets[experts]
  Tensor row_route;  // Likewise.
  Tensor route_row;  // [tokens, top_k]; -1 where there is no route

  static RoutePlan allocate(Arena& arena, Index tokens, Index top_k, Index experts);
};

/// `chosen` is i64 [tokens, top_k]: an expert, or -1 for none. Absent, every route goes to expert
/// 0.
void plan_routes(Context& context, const Tensor& chosen, const RoutePlan& plan);

struct ExpertWeights {
  Tensor gate_up;  // [experts, 2 · width, hidden], gate first
  Tensor down;     // [experts, hidden, width]
};

/// All that the backward pass needs from the forward pass.
struct ExpertBatch {
  Tensor input;          // [tokens, hidden]
  Tensor route_weights;  // f32 [tokens, top_k]; absent means all ones
  RoutePlan plan;
  Tensor preactivations;  // [tokens · top_k, 2 · width], written by the forward pass
};

/// What the input gradient leaves for the weight gradient.
struct ExpertDeltas {
  Tensor d_out;             // [tokens, hidden], given
  Tensor d_preactivations;  // [tokens · top_k, 2 · width]
  Tensor activations;       // [tokens · top_k, width], times the route's weight

  static ExpertDeltas allocate(Arena& arena, const ExpertBatch& batch, const Tensor& d_out);
};

void experts_forward(Context& context, const ExpertWeights& weights, const ExpertBatch& batch,
                     const Tensor& out);

/// Fills `deltas`. Either gradient may be absent, and then is not computed.
void experts_backward_input(Context& context, const ExpertWeights& weights,
                            const ExpertBatch& batch, const ExpertDeltas& deltas,
                            const Tensor& d_input, const Tensor& d_route_weights);

/// Either member of `gradients` may be absent, and then is not computed.
void experts_backward_weights(Context& context, const ExpertBatch& batch,
                              const ExpertDeltas& deltas, const ExpertWeights& gradients,
                              Write write);

}  // namespace turnout
