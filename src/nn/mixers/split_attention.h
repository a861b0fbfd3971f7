#pragma once

#include "nn/mixers/spec.h"
#include "nn/sequence_split.h"

// Attention under context parallelism, as in DeepSpeed-Ulysses. One all-to-all gives each rank all
// the tokens of some heads, the ordinary kernel runs on those, and another brings the results back:
//   [own tokens, heads, width] <-> [tokens, own heads, width]
// So every rank has the same work, whatever the documents and the window. Nothing more is saved for
// the backward pass, which repeats the first all-to-all.
//
// These stand in for the operations of ops/attention.h. Their tensors have the slice's tokens.

namespace turnout {

void attention_forward(Context& context, const SequenceSplit& split, const Attention& attention);
void attention_backward(Context& context, const SequenceSplit& split, const Attention& attention,
                        const Tensor& d_out, const AttentionHeads& gradients);

/// What a rank sends in that phase, for each of its tokens.
double split_attention_bytes(const AttentionShape& shape, Phase phase, Index ranks,
                             DType precision);

}  // namespace turnout
