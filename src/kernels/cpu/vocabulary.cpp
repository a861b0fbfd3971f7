#include "kernels/vocabulary.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/ids.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/views.h"
#include "kernels/gemm.h"

namespace turnout {

using namespace cpu;

namespace {

// Each block of tokens packs the head twice and rewrites its gradient, so blocks should be long;
// these bounds keep their logits near 16 MiB until the vocabulary passes 16,384.
Index tokens_per_block(Index tokens, Index vocabulary) {
  return even_piece(tokens, std::clamp<Index>((Index{4} << 20) / vocabulary, 256, 1024), 1);
}

// Returns the loss. If `d_logits` is set it gets the gradient, and it may be `logits` itself.
float cross_entropy(const Simd& simd, float* logits, Index vocabulary, Index target, float scale,
                    Row d_logits) {
  if (target == kNoTarget) {
    if (d_logits.data != nullptr) clear(d_logits, vocabulary);
    return 0;
  }
  const float largest = simd.maximum(logits, vocabulary);
  const float shortfall = largest - logits[target];
  // Summed in pieces: one running sum would drop the many tiny terms of a large vocabulary.
  constexpr Index kPiece = 1024;
  double sum = 0;
  for (Index at = 0; at < vocabulary; at += kPiece) {
    sum +=
        simd.exponentiate(logits + at, 1, largest, logits + at, std::min(kPiece, vocabulary - at));
  }
  if (d_logits.data != nullptr) {
    logits[target] = static_cast<float>(logits[target] - sum);
    simd.scale(logits, static_cast<float>(scale / sum), d_logits, vocabulary, false);
  }
  return static_cast<float>(shortfall + std::log(sum));
}

}  // namespace

void embed_forward(Context& context, const Tensor& table, const Tensor& ids, const Tensor& out) {
  check_rows("out", out, {out.size(0), out.size(1)});
  check_rows("table", table, {table.size(0), out.size(1)});
  check_ids(context, "tokens", ids, out.size(0), 0, table.size(0));
  parallel_rows(context, {out.size(0), out.size(1)}, [&](Index token, Index, int) {
    context.simd().scale(row_of(table, ids.data<Index>()[token]), 1, row_of(out, token),
                         out.size(1), false);
  });
}

void embed_backward(Context& context, const Tensor& d_out, const Tensor& ids, Index frozen_id,
                    const Tensor& d_table, Write write) {
  const Index hidden = d_out.size(1);
  check_rows("d_out", d_out, {d_out.size(0), hidden});
  check_dense("d_table", d_table, DType::f32, {d_table.size(0), hidden});
  check_ids(context, "tokens", ids, d_out.size(0), 0, d_table.size(0));
  if (write == Write::overwrite) {
    parallel_rows(context, {d_table.size(0), hidden},
                  [&](Index id, Index, int) { clear(row_of(d_table, id), hidden); });
  }
  // Each task owns some ids, so no row has two writers.
  parallel_for(context, context.threads(), [&](Index task, int) {
    for (Index token = 0; token < d_out.size(0); ++token) {
      const Index id = ids.data<Index>()[token];
      if (id % context.threads() != task || id == frozen_id) continue;
      context.simd().scale(row_of(d_out, token), 1, row_of(d_table, id), hidden, true);
    }
  });
}

void head_cross_entropy(Context& context, const Tensor& input, const Tensor& weight,
                        const Tensor& targets, const Tensor& losses,
                        const HeadGradients& gradients) {
  const Index tokens = input.size(0);
  const Index vocabulary = weight.size(0);
  require(tokens > 0 && vocabulary > 0, "the head needs at least one token and one word");
  check_ids(context, "targets", targets, tokens, kNoTarget, vocabulary);
  check_dense("losses", losses, DType::f32, {tokens});
  Arena& workspace = context.workspace();
  const Arena::Scope scope(workspace);
  const Index block = tokens_per_block(tokens, vocabulary);
  const Tensor all_logits = workspace.allocate("head.logits", DType::f32, {block, vocabulary});
  const Tensor all_d_logits =
      gradients.input && is_bf16(input)
          ? workspace.allocate("head.d_logits", DType::bf16, {block, vocabulary})
          : all_logits;

  for (Index first = 0; first < tokens; first += block) {
    const Index count = std::min(block, tokens - first);
    const Tensor rows = input.slice(0, first, count);
    const Tensor logits = all_logits.slice(0, 0, count);
    const Tensor d_logits = all_d_logits.slice(0, 0, count);
    matmul(context, rows, weight.transposed(), logits);
    parallel_rows(context, {count, vocabulary}, [&](Index row, Index, int) {
      losses.data<float>()[first + row] = cross_entropy(
          context.simd(), logits.row<float>(row), vocabulary, targets.data<Index>()[first + row],
          gradients.scale, gradients.input ? row_of(d_logits, row) : Row(nullptr));
    });
    if (!gradients.input) continue;
    matmul(context, d_logits, weight, gradients.input.slice(0, first, count));
    if (!gradients.weight) continue;
    matmul(context, d_logits.transposed(), rows, gradients.weight,
           first == 0 ? gradients.write : Write::accumulate);
  }
}

}  // namespace turnout
