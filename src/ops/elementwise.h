#pragma once

#include <span>

#include "core/random.h"
#include "ops/context.h"

// Operations on whole tensors of f32 or bf16, which are contiguous unless it says otherwise.

namespace turnout {

/// out (+)= input, rounded to the type of `out`.
void copy(Context& context, const Tensor& input, const Tensor& out, Write write = Write::overwrite);
/// Copies [tokens, width] or [tokens, heads, width], of which only the last axis need be
/// contiguous. If `input` has one head it is broadcast, and if `out` has one it gets the heads'
/// sum.
void copy_part(Context& context, const Tensor& input, const Tensor& out);
void scale_in_place(Context& context, const Tensor& tensor, float factor);
/// Sets every element of `out`, which may also be i64.
void fill(Context& context, const Tensor& out, float value);
/// out[i] = deviation · the generator's normal number `first + i`, so that a tensor can be filled
/// in any pieces. Every back end gives the same bits.
void fill_normal(Context& context, const Tensor& out, const CounterRng& random, float deviation,
                 Index first = 0);

/// Writes Σ x² over all the tensors to f64 `sum` [1], which is not finite if any element is not.
void sum_of_squares(Context& context, std::span<const Tensor> tensors, const Tensor& sum);

}  // namespace turnout
