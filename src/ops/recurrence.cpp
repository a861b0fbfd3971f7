#include "ops/recurrence.h"

#include "core/error.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/kernels.h"
#include "ops/scan_call.h"

namespace turnout {
namespace {

ScanHeads scan_heads_of(const Tensor& heads) {
  return {{heads.data<char>(), heads.stride(0), heads.dtype() == DType::bf16}, heads.stride(1)};
}

void check_recurrence_inputs(const RecurrenceInputs& given, const RecurrenceInputs& like) {
  const Index tokens = like.values.size(0), heads = like.values.size(1);
  check_rows("values", given.values, {tokens, heads, like.values.size(2)});
  check_rows("keys", given.keys, {tokens, like.keys.size(1), like.keys.size(2)});
  check_rows("queries", given.queries, like.keys.shape());
  check_dense("step_logits", given.step_logits, DType::f32, {tokens, heads});
  if (like.strength_logits)
    check_dense("strength_logits", given.strength_logits, DType::f32, {tokens, heads});
}

float* checked_state(std::string_view name, const Tensor& state, const RecurrenceInputs& inputs) {
  const Shape shape{inputs.values.size(1), inputs.keys.size(2), inputs.values.size(2)};
  if (state) check_dense(name, state, DType::f32, shape);
  return state.data<float>();
}

ScanCall checked_scan_call(const Recurrence& recurrence, const Tensor& out) {
  const RecurrenceInputs& inputs = recurrence.inputs;
  check_recurrence_inputs(inputs, inputs);
  check_rows("out", out, inputs.values.shape());
  check_offsets(recurrence.offsets);
  const Index heads = out.size(1), key_heads = inputs.keys.size(1);
  require(key_heads > 0 && heads % key_heads == 0,
          "heads is {}; it must be a multiple of key_heads, {}", heads, key_heads);
  check_dense("a_log", recurrence.a_log, DType::f32, {heads});
  check_dense("step_bias", recurrence.step_bias, DType::f32, {heads});
  if (recurrence.skip) check_dense("skip", recurrence.skip, DType::f32, {heads});
  return {.tokens = out.size(0),
          .heads = static_cast<int>(heads),
          .group = static_cast<int>(heads / key_heads),
          .key_dim = static_cast<int>(inputs.keys.size(2)),
          .value_dim = static_cast<int>(out.size(2)),
          .queries = scan_heads_of(inputs.queries),
          .keys = scan_heads_of(inputs.keys),
          .values = scan_heads_of(inputs.values),
          .out = scan_heads_of(out),
          .step_logits = inputs.step_logits.data<float>(),
          .strength_logits = inputs.strength_logits.data<float>(),
          .a_log = recurrence.a_log.data<float>(),
          .step_bias = recurrence.step_bias.data<float>(),
          .skip = recurrence.skip.data<float>(),
          .min_step = recurrence.min_step,
          .max_step = recurrence.max_step,
          .first_state = checked_state("first_state", recurrence.first_state, inputs)};
}

}  // namespace

RecurrenceInputs RecurrenceInputs::rows(Index first, Index count) const {
  const auto of = [&](const Tensor& all) { return all ? all.slice(0, first, count) : all; };
  return {of(queries), of(keys), of(values), of(step_logits), of(strength_logits)};
}

void scan_documents(Context& context, const ScanCall& call, const Tensor& offsets) {
  kernels_of(context).scan_documents(context, call, offsets);
}

void recurrence_forward(Context& context, const Recurrence& recurrence, const Tensor& out,
                        const Tensor& last_state) {
  ScanCall call = checked_scan_call(recurrence, out);
  call.last_state = checked_state("last_state", last_state, recurrence.inputs);
  scan_documents(context, call, recurrence.offsets);
}

// Heads run apart, so those that share a key head each write their own gradient for it.
void recurrence_backward(Context& context, const Recurrence& recurrence, const Tensor& d_out,
                         const RecurrenceGradients& gradients) {
  ScanCall call = checked_scan_call(recurrence, d_out);
  const RecurrenceInputs& d = gradients.inputs;
  check_recurrence_inputs(d, recurrence.inputs);
  check_dense("a_log_terms", gradients.a_log_terms, DType::f32, d.step_logits.shape());
  if (recurrence.skip)
    check_dense("skip_terms", gradients.skip_terms, DType::f32, d.step_logits.shape());

  const Arena::Scope scope(context.workspace());
  const auto for_each_head = [&](const Tensor& shared) {
    return context.workspace().allocate("recurrence.d_head", shared.dtype(),
                                        shared.shape().with(1, call.heads));
  };
  const Tensor d_queries = for_each_head(d.queries), d_keys = for_each_head(d.keys);
  call.is_backward = true;
  call.d_queries = scan_heads_of(d_queries);
  call.d_keys = scan_heads_of(d_keys);
  call.d_values = scan_heads_of(d.values);
  call.d_step_logits = d.step_logits.data<float>();
  call.d_strength_logits = d.strength_logits.data<float>();
  call.a_log_terms = gradients.a_log_terms.data<float>();
  call.skip_terms = gradients.skip_terms.data<float>();
  call.d_first_state = checked_state("d_first_state", gradients.first_state, recurrence.inputs);
  call.d_last_state = checked_state("d_last_state", gradients.last_state, recurrence.inputs);
  scan_documents(context, call, recurrence.offsets);
  for (Index head = 0; head < d.keys.size(1); ++head) {
    for (const auto& [parts, sum] : {std::pair(d_queries, d.queries), {d_keys, d.keys}})
      copy_part(context, parts.slice(1, head * call.group, call.group), sum.slice(1, head, 1));
  }
}

}  // namespace turnout
