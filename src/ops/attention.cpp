#include "ops/attention.h"

#include "core/error.h"
#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {
namespace {

void check_attention(const Attention& attention) {
  const auto& [queries, keys, values, documents, out, log_sum_exp, scale, window] = attention;
  const Index tokens = queries.size(0), heads = queries.size(1), kv_heads = keys.size(1);
  const Index cached = keys.size(0) - tokens, count = check_offsets(documents.offsets);
  check_rows("queries", queries, {tokens, heads, queries.size(2)});
  check_rows("keys", keys, {cached + tokens, kv_heads, queries.size(2)});
  check_rows("values", values, keys.shape().with(2, values.size(2)));
  check_rows("out", out, {tokens, heads, values.size(2)});
  require(scale > 0 && window >= 0, "scale must be positive, and window not negative");
  check_dense("log_sum_exp", log_sum_exp, DType::f32, {heads, tokens});
  require(keys.dtype() == queries.dtype() && values.dtype() == queries.dtype(),
          "queries, keys and values must have one type");
  require(kv_heads > 0 && heads % kv_heads == 0,
          "heads is {}; it must be a multiple of kv_heads, {}", heads, kv_heads);
  require(cached == 0 || (cached > 0 && count == 1),
          "keys must match queries row for row, unless they are one document's cache");
}

}  // namespace

void attention_forward(Context& context, const Attention& attention) {
  check_attention(attention);
  kernels_of(context).attention_forward(context, attention);
}

void attention_backward(Context& context, const Attention& attention, const Tensor& d_out,
                        const AttentionHeads& gradients) {
  check_attention(attention);
  require(attention.keys.size(0) == attention.queries.size(0),
          "attention over cached keys has no backward pass");
  check_rows("d_out", d_out, attention.out.shape());
  require(d_out.dtype() == attention.queries.dtype(), "d_out must have the type of queries");
  check_rows("d_queries", gradients.queries, attention.queries.shape());
  check_rows("d_keys", gradients.keys, attention.keys.shape());
  check_rows("d_values", gradients.values, attention.values.shape());
  kernels_of(context).attention_backward(context, attention, d_out, gradients);
}

}  // namespace turnout
