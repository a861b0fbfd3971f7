#pragma once

#include "kernels/context.h"

// The softmax top-k gate and its two losses.

namespace turnout {

struct Routing {
  Tensor probabilities;  // f32 [tokens, experts]
  Tensor log_sum_exp;    // f32 [tokens]
  Tensor chosen;         // i64 [tokens, top_k], best first; ties go to the lower expert
  Tensor weights;        // f32 [tokens, top_k]
  Tensor counts;         // i64 [experts]: routes to each

  static Routing allocate(Arena& arena, Index tokens, Index experts, Index top_k);
};

/// Columns of the f32 [2] tensor that a gate's losses are written to.
/// The balance loss counts all choices and is 1 at perfect balance. The z-loss is the mean square
/// of the logits' log-sum-exp.
enum RouterLoss : std::uint8_t { kBalanceLoss, kZLoss, kRouterLosses };

/// `logits` is f32 [tokens, experts]. With `normalize`, a token's weights sum to 1.
void route_forward(Context& context, const Tensor& logits, bool normalize, const Routing& routing,
                   const Tensor& losses);

struct RoutingGradients {
  Tensor weights;  // f32 [tokens, top_k]
  float balance_loss = 0;
  float z_loss = 0;
};

void route_backward(Context& context, const Routing& routing, bool normalize,
                    const RoutingGradients& gradients, const Tensor& d_logits);

}  // namespace turnout
