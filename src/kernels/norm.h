#pragma once

#include "kernels/context.h"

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

/// Fills f32 [positions, head_dim] with each position's cosines, then its sines.
void fill_rotary_table(Context& context, double theta, const Tensor& table);

/// RMSNorm over each head, then the rotary position embedding on the head's two halves.
struct HeadRotation {
  Tensor weight;     // f32 [head_dim]
  Tensor table;      // From fill_rotary_table.
  Tensor positions;  // i64 [tokens], each a row of the table
  float epsilon = 0;
};

/// All of these are [tokens, heads, head_dim], with each token's heads contiguous.
void rotate_heads_forward(Context& context, const HeadRotation& rotation, const Tensor& input,
                          const Tensor& out);
/// Overwrites `d_input`, which may be `d_out`. `d_weight` may be absent.
void rotate_heads_backward(Context& context, const HeadRotation& rotation, const Tensor& input,
                           const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight,
                           Write write);

}  // namespace turnout
