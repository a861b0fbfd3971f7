#pragma once

#include "ops/context.h"

// Permuting tokens for expert parallelism's all-to-all, and unpermuting what comes back. Rank r of
// a group has the experts from r · experts_per_rank on.

namespace turnout {

/// Divides routes among the copies of their experts. `places` gets, for each route of i64 `chosen`
/// [tokens, top_k], its place by i64 `pieces` [any, 2], as ops/route_pieces.h defines them. A route
/// of -1 stays so. Tokens are counted from `first_token`.
void place_routes(Context& context, const Tensor& chosen, const Tensor& pieces, Index first_token,
                  const Tensor& places);

/// From i64 `chosen` [tokens, top_k], fills i64 `destinations` [tokens, most] with the ranks that
/// each token goes to, once each and in rising order, and then -1. A token goes to the ranks of its
/// experts, or with `to_all` to every rank below `most`. `counts` is i64 [ranks, 2], for the tokens
/// and the routes that each gets.
void find_destinations(Context& context, const Tensor& chosen, Index experts_per_rank, bool to_all,
                       const Tensor& destinations, const Tensor& counts);

/// Renumbers `chosen` from expert `first`. Routes to any but the next `count` become -1.
void keep_own_routes(Context& context, const Tensor& chosen, Index first, Index count);

/// Permutes: out[i] = input[picks[i]], for matrices of any one type.
void gather_rows(Context& context, const Tensor& input, const Tensor& picks, const Tensor& out);

/// Unpermutes: out[i] (+)= Σ over j of rows[picks[i, j]], summed in f32 and in order of j. `picks`
/// is i64 [rows of `out`, any], and an entry of -1 adds nothing.
void sum_rows(Context& context, const Tensor& rows, const Tensor& picks, const Tensor& out,
              Write write = Write::overwrite);

}  // namespace turnout
