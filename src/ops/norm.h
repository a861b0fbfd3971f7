#pragma once

#include "ops/context.h"

namespace turnout {

/// What RMSNorm keeps for its backward pass, in place of its input.
struct NormSaved {
  Tensor normalized;   // [tokens, width]: the output before the weight
  Tensor inverse_rms;  // f32 [tokens]
};

/// `weight` is f32 [width].
void rms_norm_forward(Context& context, const Tensor& input, const Tensor& weight, float epsilon,
                      const NormSaved& saved, const Tensor& out);

/// Adds to `d_input`, as a residual branch does. `d_weight` may be absent.
void rms_norm_backward(Context& context, const NormSaved& saved, const Tensor& weight,
                       const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight,
                       Write write);

}  // namespace turnout
