#pragma once

#include "ops/context.h"

// Causal attention over packed documents, with grouped queries (GQA) and an optional sliding
// window. As in FlashAttention, scores exist only a tile at a time. For each head and document:
//   S = scale · Q Kᵀ, masked;  log_sum_exp = log Σ exp(S) over the keys
//   P = exp(S - log_sum_exp);  out = P V

namespace turnout {

/// Runs of tokens that attend only within themselves, like FlashAttention's cu_seqlens.
struct Documents {
  Tensor offsets;     // i64 [documents + 1], from 0 to the token count
  Index longest = 0;  // An upper bound on a document's length.
};

/// `cached` counts the keys of a KV cache, which precede the queries' own. It is 0 unless there is
/// one document and no backward pass.
struct Attention {
  Tensor queries;  // [tokens, heads, head_dim]
  Tensor keys;     // [cached + tokens, kv_heads, head_dim]
  Tensor values;   // [cached + tokens, kv_heads, value_dim]
  Documents documents;
  Tensor out;          // [tokens, heads, value_dim], written by the forward pass
  Tensor log_sum_exp;  // f32 [heads, tokens], also written by the forward pass
  float scale;         // Multiplies the scores.
  Index window = 0;    // A query sees this many keys, its own included. 0 is no limit.
};

struct AttentionHeads {
  Tensor queries, keys, values;
};

void attention_forward(Context& context, const Attention& attention);
/// Overwrites `gradients`, which have the shapes of the inputs. With delta = Σ d_out · out for each
/// query, and dS = P ∘ (d_out Vᵀ - delta):
///   dQ = scale · dS K;  dK = scale · dSᵀ Q;  dV = Pᵀ d_out
void attention_backward(Context& context, const Attention& attention, const Tensor& d_out,
                        const AttentionHeads& gradients);

}  // namespace turnout
