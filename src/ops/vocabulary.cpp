#include "ops/vocabulary.h"

#include "core/error.h"
#include "ops/checks.h"
#include "ops/gemm.h"
#include "ops/kernels.h"

namespace turnout {

void embed_forward(Context& context, const Tensor& table, const Tensor& ids, const Tensor& out) {
  check_rows("out", out, {out.size(0), out.size(1)});
  check_rows("table", table, {table.size(0), out.size(1)});
  check_dense("tokens", ids, DType::i64, {out.size(0)});
  kernels_of(context).embed_forward(context, table, ids, out);
}

void embed_backward(Context& context, const Tensor& d_out, const Tensor& ids, Index frozen_id,
                    const Tensor& d_table, Write write) {
  check_rows("d_out", d_out, {d_out.size(0), d_out.size(1)});
  check_dense("d_table", d_table, DType::f32, {d_table.size(0), d_out.size(1)});
  check_dense("tokens", ids, DType::i64, {d_out.size(0)});
  kernels_of(context).embed_backward(context, d_out, ids, frozen_id, d_table, write);
}

void multiply_head_runs(Context& context, const Tensor& d_logits, const Tensor& input,
                        const HeadGradients& gradients, Write write) {
  for (Index row = 0; const auto& [first, count] : gradients.runs) {
    matmul(context, d_logits.slice(1, first, count).transposed(), input,
           gradients.weight.slice(0, row, count), write);
    row += count;
  }
}

void head_cross_entropy(Context& context, const Tensor& input, const Head& head,
                        const Targets& targets, const Tensor& losses,
                        const HeadGradients& gradients) {
  const Index tokens = input.size(0), hidden = input.size(1), vocabulary = head.weight.size(0);
  require(tokens > 0 && vocabulary > 0, "the head needs a token and a vocabulary");
  check_dense_floats("input", input, {tokens, hidden});
  check_rows("weight", head.weight, {vocabulary, hidden});
  check_dense("targets", targets.ids, DType::i64, {tokens});
  check_dense("scored", targets.scored, DType::i64, {std::min(targets.scored.size(0), tokens)});
  check_dense("losses", losses, DType::f32, {tokens});
  if (gradients.input) check_dense_floats("d_input", gradients.input, input.shape());
  if (gradients.token_weights)
    check_dense("token_weights", gradients.token_weights, DType::f32, {tokens});
  Index rows = gradients.runs.empty() ? vocabulary : 0;
  for (const auto& [first, count] : gradients.runs) {
    require(first >= 0 && count > 0 && first + count <= vocabulary, "the head has no rows {} to {}",
            first, first + count - 1);
    rows += count;
  }
  if (gradients.weight) check_dense_floats("d_weight", gradients.weight, {rows, hidden});
  kernels_of(context).head_cross_entropy(context, input, head, targets, losses, gradients);
}

}  // namespace turnout
