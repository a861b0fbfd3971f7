#pragma once

#include <span>

#include "ops/adamw_factors.h"
#include "ops/context.h"

namespace turnout {

/// One parameter's contiguous tensors, all of one shape. `mean` and `square_mean` are Adam's first
/// and second moments. The first four are f32.
struct AdamWTensors {
  Tensor weight, gradient, mean, square_mean;
  Tensor rounded;  // A bf16 copy of the new weight; may be absent.
  bool decays = false;
  Tensor moments{};  // u16, as in ops/quantized_moments.h. If present, it replaces both moments.
};

struct AdamWStep {
  Index number = 1;  // The first step is number 1.
  double learning_rate = 0, beta1 = 0, beta2 = 0, epsilon = 0, weight_decay = 0;
  double gradient_scale = 1;  // Gradient clipping's factor.

  AdamWFactors factors(bool decays) const;
};

/// PyTorch's AdamW, fused into one pass over memory. AdamWFactors gives the formula.
void adamw_update(Context& context, std::span<const AdamWTensors> parameters,
                  const AdamWStep& step);

}  // namespace turnout
