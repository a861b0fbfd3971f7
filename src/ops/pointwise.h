#pragma once

#include <cstdint>
#include "core/tensor.h"
#include "ops/context.h"

// A function of each element, times an optional factor: the gates, clamps and caps of a model.
// Tensors are [tokens, width] or [tokens, heads, width], all of one shape, and only the last axis
// need be contiguous. Any output may be any input.

namespace turnout {

struct Pointwise {
  /// `clamp` is to ±limit, and `soft_cap` is limit · tanh(x / limit).
  enum class Function : std::uint8_t { identity, sigmoid, silu, clamp, soft_cap };

  Function function = Function::identity;
  float limit = 0;
};

/// The two arguments, or their gradients.
struct PointwiseInputs {
  Tensor input;
  Tensor factor{};  // Absent means 1.
};

/// out = function(input) · factor
void pointwise_forward(Context& context, Pointwise function, const PointwiseInputs& inputs,
                       const Tensor& out);

/// Overwrites the gradients that are present:
///   d_input = d_out · function'(input) · factor;  d_factor = d_out · function(input)
void pointwise_backward(Context& context, Pointwise function, const PointwiseInputs& inputs,
                        const Tensor& d_out, const PointwiseInputs& gradients);

}  // namespace turnout
