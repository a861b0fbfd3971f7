#pragma once

#include "ops/context.h"

// Causal attention with grouped queries. Scores exist only a tile at a time.

namespace turnout {

/// Runs of tokens that attend only within themselves.
struct Documents {
  Tensor offsets;     // i64 [documents + 1], from 0 to the token count
  Index longest = 0;  // No document has more tokens.
};

/// `cached` is 0 unless there is one document and no backward pass.
struct Attention {
  Tensor queries;  // [tokens, heads, head_dim]
  Tensor keys;     // [cached + tokens, kv_heads, head_dim]
  Tensor values;   // [cached + tokens, kv_heads, value_dim]
  Documents documents;
  Tensor out;          // [tokens, heads, value_dim], written by the forward pass
  Tensor log_sum_exp;  // f32 [heads, tokens], likewise
  float scale;         // Multiplies the scores.
  Index window = 0;    // A query sees so many keys, its own included. 0 is no limit.
};

struct AttentionHeads {
  Tensor queries, keys, values;
};

void attention_forward(Context& context, const Attention& attention);
void attention_backward(Context& context, const Attention& attention, const Tensor& d_out,
                        const AttentionHeads& gradients);

}  // namespace turnout
