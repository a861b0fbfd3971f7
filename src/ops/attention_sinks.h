#pragma once

#include "ops/attention.h"

// gpt-oss's attention sinks: a learned logit for each head, which joins the softmax and has no
// value. Once it is in `log_sum_exp` and `out`, `attention_backward` needs no change.

namespace turnout {

/// Follows `attention_forward`. With f32 `sinks` [heads]:
///   out *= sigmoid(log_sum_exp - sink);  log_sum_exp = log(exp(log_sum_exp) + exp(sink))
void add_sinks(Context& context, const Attention& attention, const Tensor& sinks);

/// Fills f32 `terms` [tokens, heads], whose sum over the tokens is the sinks' gradient:
///   term = -exp(sink - log_sum_exp) · <d_out, out>
void sink_gradient_terms(Context& context, const Attention& attention, const Tensor& sinks,
                         const Tensor& d_out, const Tensor& terms);

}  // namespace turnout
