#pragma once

#include "ops/context.h"

namespace turnout {

/// What RMSNorm keeps for its backward pass, in place of its input.
struct NormSaved {
  Tensor normalized;   // [tokens, width]: the output before the weight
  Tensor inverse_rms;  // f32 [tokens]
};

/// RMSNorm over each row of `input` [tokens, width], with f32 `weight` [width]:
///   inverse_rms = 1 / √(mean(input²) + epsilon)
///   normalized = input · inverse_rms;  out = normalized · weight
void rms_norm_forward(Context& context, const Tensor& input, const Tensor& weight, float epsilon,
                      const NormSaved& saved, const Tensor& out);

/// Always adds to `d_input`, as a residual branch needs. `write` applies to `d_weight`, which may
/// be absent. With g = d_out · weight:
///   d_input += inverse_rms · (g - normalized · mean(g · normalized))
///   d_weight = Σ over the tokens of  d_out · normalized
void rms_norm_backward(Context& context, const NormSaved& saved, const Tensor& weight,
                       const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight,
                       Write write);

}  // namespace turnout
