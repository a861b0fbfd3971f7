#pragma once

#include "kernels/context.h"

// DeepSpeed's residual MoE: out = a₀ · routed experts + a₁ · shared expert, where a is a softmax of
// two logits. Both shares go into route weights, so the experts' outputs need not be kept.

namespace turnout {

/// All are f32.
struct ResidualMix {
  Tensor logits;         // [tokens, 2], before the bias
  Tensor bias;           // [2]
  Tensor route_weights;  // [tokens, top_k], from the gate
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

}  // namespace turnout
