#pragma once

#include "core/tensor.h"
#include "ops/context.h"

// A causal depthwise convolution over packed documents, as PyTorch's Conv1d with a group for each
// channel. A token reads no further back than its position, so nothing crosses into a document:
//   out[t, c] = bias[c] + Σ over j ≤ positions[t] of  weight[c, taps - 1 - j] · input[t - j, c]

namespace turnout {

struct CausalConvolution {
  /// [cached + tokens, channels]. `cached` counts earlier tokens of the first document, and is 0 if
  /// there is a backward pass.
  Tensor input;
  Tensor weight;     // f32 [channels, taps]
  Tensor bias;       // f32 [channels], or absent
  Tensor positions;  // i64 [tokens], counted from the start of each document
};

/// `out` is [tokens, channels].
void convolve_forward(Context& context, const CausalConvolution& convolution, const Tensor& out);

/// Overwrites `d_input`. `write` applies to f32 `d_weight`, which may be absent. The bias's
/// gradient is `sum_columns` of `d_out`.
void convolve_backward(Context& context, const CausalConvolution& convolution, const Tensor& d_out,
                       const Tensor& d_input, const Tensor& d_weight, Write write);

}  // namespace turnout
