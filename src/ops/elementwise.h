#pragma once

#include <span>

#include "core/random.h"
#include "ops/context.h"

// Operations on whole tensors of f32 or bf16, which are contiguous unless it says otherwise.

namespace turnout {

/// Copies or adds, rounding to the type of `out`.
void copy(Context& context, const Tensor& input, const Tensor& out, Write write = Write::overwrite);
/// For matrices or heads of which only the last axis need be contiguous. Between one head and
/// several, the one is copied to each, or gets their sum.
void copy_part(Context& context, const Tensor& input, const Tensor& out);
void scale_in_place(Context& context, const Tensor& tensor, float factor);
/// `out` may also be i64.
void fill(Context& context, const Tensor& out, float value);
/// With the stream's numbers from `first` on, so that a tensor can be filled in any pieces. Every
/// back end gives the same bits.
void fill_normal(Context& context, const Tensor& out, const CounterRng& random, float deviation,
                 Index first = 0);

/// Into f64 `sum` [1], which is not finite if any element is not.
void sum_of_squares(Context& context, std::span<const Tensor> tensors, const Tensor& sum);

}  // namespace turnout
