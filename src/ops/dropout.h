#pragma once

#include "core/random.h"
#include "ops/context.h"

// Dropout's mask. It is never stored, but drawn again wherever it is needed.

namespace turnout {

/// Which elements of rows of `width` columns are kept. A draw of 64 bits decides four neighbouring
/// columns, each by 16 bits, so the rate is rounded to a multiple of 2⁻¹⁶.
struct MaskDraws {
  static constexpr int kColumns = 4;

  CounterRng random;
  std::uint32_t threshold;
  Index draws_per_token;

  /// For the four columns from `column`, which is a multiple of 4.
  constexpr std::uint64_t draw(Index token_index, Index column) const {
    return random.bits(token_index * draws_per_token + column / kColumns);
  }
  constexpr bool keeps(std::uint64_t drawn, int nth) const {
    return (drawn >> (16 * nth) & 0xffffU) >= threshold;
  }
};

/// A mask that depends only on the generator, each token's index and the column. So a token has the
/// same mask in any micro-batch and on any rank or device.
struct DropoutMask {
  CounterRng random;
  double rate;
  Tensor token_indices;  // i64 [tokens]
  Tensor row_token{};    // i64 [rows], if the rows are not the tokens. Its range is not checked.

  /// The same mask, for rows that each belong to one of the tokens.
  DropoutMask by_row(const Tensor& tokens_of_rows) const {
    return {random, rate, token_indices, tokens_of_rows};
  }
  MaskDraws draws(Index width) const;
};

/// out [rows, width] (+)= `input`, with 0 for the elements that the mask drops. The others are not
/// scaled, and so not rounded: the caller folds 1 / (1 - rate) into a GEMM. The same call on the
/// gradient is the backward pass. `out` may be `input`.
void apply_mask(Context& context, const DropoutMask& mask, const Tensor& input, const Tensor& out,
                Write write = Write::overwrite);

/// Returns a masked copy of `input` in the workspace.
Tensor masked(Context& context, const DropoutMask& mask, const Tensor& input);

}  // namespace turnout
