#pragma once

#include "ops/context.h"

// Dense and grouped GEMMs. Operands are f32 or bf16, as stored or transposed, and accumulation is
// always in f32.
//
// `offsets` is i64 [groups + 1], starts at 0 and never falls. Group g owns rows offsets[g] up to
// offsets[g + 1]. Rows past the last group are never read.

namespace turnout {

/// out [m, n] = left [m, k] · right [k, n].
void matmul(Context& context, const Tensor& left, const Tensor& right, const Tensor& out,
            Write write = Write::overwrite);

/// out [rows, out] = input [rows, in] · weights [groups, out, in]ᵀ. Rows past the last group are 0.
void grouped_forward(Context& context, const Tensor& input, const Tensor& weights,
                     const Tensor& offsets, const Tensor& out);

/// d_input [rows, in] = d_out [rows, out] · weights. Rows past the last group are 0.
void grouped_input_gradient(Context& context, const Tensor& d_out, const Tensor& weights,
                            const Tensor& offsets, const Tensor& d_input);

/// The rows of a matrix, taken in order or gathered through the indices in `picks`.
struct RowSource {
  Tensor matrix;
  Tensor picks{};  // i64 [rows], each a row of `matrix`. Their range is not checked.
  /// Optionally the inverse of `picks`: i64 [rows of `matrix`, any], listing the positions that
  /// pick each row, padded with -1. With it, a GPU's permutation reads each row only once.
  Tensor places{};
};

/// d_weights [groups, out, in] = d_outᵀ · input, summed over each group's rows. An empty group's
/// gradient is zero when overwriting and untouched when accumulating. It may be stored transposed.
void grouped_weight_gradient(Context& context, const RowSource& d_out, const RowSource& input,
                             const Tensor& offsets, const Tensor& d_weights, Write write);

}  // namespace turnout
