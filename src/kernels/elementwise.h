#pragma once

#include <span>

#include "core/random.h"
#include "kernels/context.h"

// Operations on whole contiguous tensors of f32 or bf16.

namespace turnout {

/// Copies or adds, rounding to the type of `out`.
void copy(Context& context, const Tensor& input, const Tensor& out, Write write = Write::overwrite);
void fill(Context& context, const Tensor& out, float value);
/// With the stream's numbers from `first` on, so that a tensor can be filled in any pieces.
void fill_normal(Context& context, const Tensor& out, const RandomStream& random, float deviation,
                 Index first = 0);

/// Not finite if any element is not. This waits for its result.
double sum_of_squares(Context& context, std::span<const Tensor> tensors);

}  // namespace turnout
