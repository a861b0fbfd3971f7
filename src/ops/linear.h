#pragma once

#include "ops/context.h"
#include "ops/dropout.h"
#include "ops/weight_view.h"

namespace turnout {

/// A matrix for each expert, and optionally a low-rank adapter. It acts as
/// weight + lora_scale · lora_b · lora_a, but that sum is never formed.
struct Projection {
  WeightView weight;  // [experts, out, in]
  Tensor lora_a{};    // [experts, rank, in]
  Tensor lora_b{};    // [experts, out, rank]
  float lora_scale = 1;
};

/// The transposed projection, which maps the output's gradient to the input's.
Projection transposed(const Projection& projection);

/// out [rows, out] = input · projectionᵀ + bias, for a projection of one expert. With an adapter,
/// `low_rank` [rows, rank] gets lora_scale · input · lora_aᵀ. `bias` is f32 [out], or absent.
void project(Context& context, const Projection& projection, const Tensor& bias,
             const Tensor& input, const Tensor& low_rank, const Tensor& out, Write write);

/// `project` with dropout on the adapter's input: `low_rank` gets lora_scale · (mask ⊙ input) ·
/// lora_aᵀ. lora_scale must include 1 / (1 - rate).
void project_with_dropout(Context& context, const Projection& projection, const DropoutMask& mask,
                          const Tensor& bias, const Tensor& input, const Tensor& low_rank,
                          const Tensor& out, Write write);

/// Its input gradient, for the same projection:
///   d_low_rank = lora_scale · d_out · lora_b
///   d_input (+)= d_out · weight + mask ⊙ (d_low_rank · lora_a)
void project_back_with_dropout(Context& context, const Projection& projection,
                               const DropoutMask& mask, const Tensor& d_out,
                               const Tensor& d_low_rank, const Tensor& d_input, Write write);

/// The gradient of `project`'s bias: d_bias [out] (+)= the sum of the rows of d_out [rows, out].
void sum_columns(Context& context, const Tensor& d_out, const Tensor& d_bias, Write write);

}  // namespace turnout
