#pragma once

#include "ops/context.h"

// Learned weights for a shared expert. They are folded into the route weights, so the experts'
// outputs need not be saved for the backward pass.

namespace turnout {

/// DeepSpeed's residual MoE: out = a₀ · routed experts + a₁ · shared expert, where a is a softmax
/// of two logits. All are f32.
struct ResidualMix {
  Tensor logits;         // [tokens, 2], before the bias
  Tensor bias;           // [2]
  Tensor route_weights;  // [tokens, top_k], from the router
};

/// Route weights after mixing, or their gradients.
struct MixedWeights {
  Tensor routed;  // [tokens, top_k]
  Tensor shared;  // [tokens, 1]
};

void mix_residual_forward(Context& context, const ResidualMix& mix, const MixedWeights& out);

/// `gradients.bias` is optional, and `write` applies to it alone. The gradient of the route
/// weights may overwrite `d_out.routed`.
void mix_residual_backward(Context& context, const ResidualMix& mix, const MixedWeights& d_out,
                           const ResidualMix& gradients, Write write);

/// Qwen2-MoE's shared expert gate: replaces f32 logits [tokens, 1] by their sigmoid.
void gate_shared_forward(Context& context, const Tensor& logits);
/// The sigmoid's backward pass, in place: gradient [tokens, 1] *= shares · (1 - shares).
void gate_shared_backward(Context& context, const Tensor& shares, const Tensor& gradient);

}  // namespace turnout
