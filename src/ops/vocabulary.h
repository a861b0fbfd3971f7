#pragma once

#include <span>

#include "ops/context.h"

// The two ends of a language model, where token ids meet a [vocabulary, hidden] matrix.

namespace turnout {

/// A target that is neither trained nor scored.
constexpr Index kNoTarget = -1;

/// out [tokens, hidden] = table[ids].
void embed_forward(Context& context, const Tensor& table, const Tensor& ids, const Tensor& out);

/// Adds each row of `d_out` to its token's row, in token order. Row `frozen_id` gets nothing.
void embed_backward(Context& context, const Tensor& d_out, const Tensor& ids, Index frozen_id,
                    const Tensor& d_table, Write write);

struct HeadGradients {
  /// Neighbouring rows of the head.
  struct Run {
    Index first, count;
  };

  float scale = 0;  // The gradient of each token's loss.
  Tensor input;     // [tokens, hidden]; absent when only the loss is wanted
  Tensor weight;    // [vocabulary, hidden]; may be absent
  Write write = Write::overwrite;
  /// If there are any, `weight` is the gradient of only these rows, end to end.
  std::span<const Run> runs{};
};

/// For back ends: a block's term of the gradient of those runs, d_logits[:, run]ᵀ · input.
void multiply_head_runs(Context& context, const Tensor& d_logits, const Tensor& input,
                        const HeadGradients& gradients, Write write);

struct Head {
  Tensor weight;  // [vocabulary, hidden]
  float logit_scale = 1;
};

struct Targets {
  Tensor ids;  // i64 [tokens]
  /// i64: the tokens whose id is not kNoTarget, rising. The host lists them, because their number
  /// sizes the head's products.
  Tensor scored;
};

/// Writes each token's cross-entropy to f32 `losses` [tokens]. A token with kNoTarget has 0, and
/// costs nothing. The logits exist only for a block of tokens at a time, which is why the gradients
/// are taken in the same call.
void head_cross_entropy(Context& context, const Tensor& input, const Head& head,
                        const Targets& targets, const Tensor& losses,
                        const HeadGradients& gradients = {});

}  // namespace turnout
