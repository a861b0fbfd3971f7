#pragma once

#include <span>

#include "ops/context.h"
#include "ops/pointwise.h"

// The embedding and the LM head, each a [vocabulary, hidden] matrix.

namespace turnout {

/// A target that is neither trained nor scored.
constexpr Index kNoTarget = -1;

/// out [tokens, hidden] = table[ids].
void embed_forward(Context& context, const Tensor& table, const Tensor& ids, const Tensor& out);

/// d_table[ids[t]] += d_out[t], in token order. Row `frozen_id` gets nothing, like PyTorch's
/// padding_idx.
void embed_backward(Context& context, const Tensor& d_out, const Tensor& ids, Index frozen_id,
                    const Tensor& d_table, Write write);

struct HeadGradients {
  /// A range of consecutive rows of the head's weight.
  struct Run {
    Index first, count;
  };

  float scale = 0;  // The gradient of each token's loss.
  Tensor input;     // [tokens, hidden]; absent when only the loss is wanted
  Tensor weight;    // [vocabulary, hidden]; may be absent
  Write write = Write::overwrite;
  /// If this is not empty, `weight` holds the gradient of only these rows, concatenated.
  std::span<const Run> runs{};
  Tensor token_weights{};  // f32 [tokens], each a further factor of `scale`; may be absent
};

/// For back ends: writes d_logits[:, run]ᵀ · input for each of `gradients.runs`, from one block of
/// tokens.
void multiply_head_runs(Context& context, const Tensor& d_logits, const Tensor& input,
                        const HeadGradients& gradients, Write write);

struct Head {
  Tensor weight;  // [vocabulary, hidden]
  float logit_scale = 1;
  float soft_cap = 0;  // If not 0, each product x becomes soft_cap · tanh(x / soft_cap) first.

  Pointwise capping() const { return {Pointwise::Function::soft_cap, soft_cap}; }
};

struct Targets {
  Tensor ids;  // i64 [tokens]
  /// i64: the indices of the tokens whose id is not kNoTarget, in rising order. The host lists
  /// them, because their number sizes the head's GEMMs.
  Tensor scored;
};

/// The LM head fused with cross-entropy. For `input` [tokens, hidden] and f32 `losses` [tokens]:
///   z = logit_scale · input · weightᵀ;  loss = logsumexp(z) - z[target]
///   d = gradients.scale · token_weight · logit_scale · (softmax(z) - onehot(target))
///   d_input = d · weight;  d_weight = dᵀ · input
/// A token with kNoTarget has a loss of 0, and costs nothing. The logits exist only for a block of
/// tokens at a time (up to 1,024 on the CPU), so the gradients are taken in the same call.
void head_cross_entropy(Context& context, const Tensor& input, const Head& head,
                        const Targets& targets, const Tensor& losses,
                        const HeadGradients& gradients = {});

}  // namespace turnout
