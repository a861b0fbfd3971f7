#pragma once

#include <cmath>

#include "ops/attention.h"

// The linear recurrence of Gated DeltaNet and of Mamba-2. Each head has a state S [key_dim,
// value_dim], which is 0 at the start of each document. For each token:
//   dt = clamp(softplus(step_logit + step_bias), min_step, max_step)
//   S *= exp(-exp(a_log) · dt)
//   S += sigmoid(strength_logit) · k (v - Sᵀ k)ᵀ    DeltaNet's delta rule, or
//   S += dt · k vᵀ                                  Mamba-2, whose C, B and x are q, k and v
//   out = Sᵀ q + skip · v
// chunked_scan.h computes it, in f32 whatever the inputs' type.

namespace turnout {

/// The inputs that have a value for each token, or their gradients. Each key head serves
/// heads / key_heads consecutive heads.
struct RecurrenceInputs {
  Tensor queries, keys;    // [tokens, key_heads, key_dim]
  Tensor values;           // [tokens, heads, value_dim]
  Tensor step_logits;      // f32 [tokens, heads]
  Tensor strength_logits;  // f32 [tokens, heads]. If it is present, the delta rule applies.

  RecurrenceInputs rows(Index first, Index count) const;
};

struct Recurrence {
  RecurrenceInputs inputs;
  Tensor a_log, step_bias;  // f32 [heads]
  Tensor skip;              // f32 [heads], or absent
  Tensor offsets;           // As in Documents.
  float min_step = 0, max_step = INFINITY;
  /// f32 [heads, key_dim, value_dim]. If it is present, the first document goes on from it.
  Tensor first_state{};
};

/// `out` has the shape of the values. `last_state`, if it is given, gets the state after the last
/// token. With one document it may be `first_state`.
void recurrence_forward(Context& context, const Recurrence& recurrence, const Tensor& out,
                        const Tensor& last_state = {});

/// The gradient of a vector with an entry for each head is a sum over the tokens. For `step_bias`
/// the terms are those of `step_logits`.
struct RecurrenceGradients {
  RecurrenceInputs inputs;
  Tensor a_log_terms, skip_terms;  // f32 [tokens, heads]. The second is present if `skip` is.
  /// Both are optional. The first is written. The second is read, as `d_out` is.
  Tensor first_state{}, last_state{};
};

/// Overwrites `gradients`. It needs nothing from the forward pass: it recomputes the state at each
/// chunk's start, in workspace that is linear in the tokens.
void recurrence_backward(Context& context, const Recurrence& recurrence, const Tensor& d_out,
                         const RecurrenceGradients& gradients);

struct ScanCall;

/// For back ends: runs ChunkedScan on each head of each document.
void scan_documents(Context& context, const ScanCall& call, const Tensor& offsets);

}  // namespace turnout
