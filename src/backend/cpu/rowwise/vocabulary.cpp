#include <algorithm>
#include <cmath>

#include "backend/cpu/ids.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"

namespace turnout::cpu {

namespace {

// Each block of tokens packs the head twice and rewrites its gradient, so blocks should be long;
// these bounds keep their logits near 16 MiB until the vocabulary passes 16,384.
Index tokens_per_block(Index tokens, Index vocabulary) {
  return even_piece(tokens, std::clamp<Index>((Index{4} << 20) / vocabulary, 256, 1024), 1);
}

// Returns one token's loss. If `d_logits` is set it gets the gradient, and it may be `logits`.
float cross_entropy(const Simd& simd, float* logits, Index vocabulary, Index target,
                    float logit_scale, float scale, Row d_logits) {
  const float largest = logit_scale * simd.maximum(logits, vocabulary);
  const float shortfall = std::fma(-logit_scale, logits[target], largest);
  // Summed in pieces: one running sum would drop the many tiny terms of a large vocabulary.
  constexpr Index kPiece = 1024;
  double sum = 0;
  for (Index at = 0; at < vocabulary; at += kPiece) {
    sum += simd.exponentiate(logits + at, logit_scale, largest, logits + at,
                             std::min(kPiece, vocabulary - at));
  }
  if (d_logits.data != nullptr) {
    logits[target] = static_cast<float>(logits[target] - sum);
    simd.scale(logits, static_cast<float>(logit_scale * scale / sum), d_logits, vocabulary, false);
  }
  return static_cast<float>(shortfall + std::log(sum));
}

}  // namespace

void embed_forward(Context& context, const Tensor& table, const Tensor& ids, const Tensor& out) {
  check_ids(context, "tokens", ids, 0, table.size(0));
  parallel_rows(context, {out.size(0), out.size(1)}, [&](Index token, Index, int) {
    simd_of(context).scale(row_of(table, ids.data<Index>()[token]), 1, row_of(out, token),
                           out.size(1), false);
  });
}

void embed_backward(Context& context, const Tensor& d_out, const Tensor& ids, Index frozen_id,
                    const Tensor& d_table, Write write) {
  const Index hidden = d_out.size(1);
  check_ids(context, "tokens", ids, 0, d_table.size(0));
  if (write == Write::overwrite) {
    parallel_rows(context, {d_table.size(0), hidden},
                  [&](Index id, Index, int) { clear(row_of(d_table, id), hidden); });
  }
  // Each task owns some ids, so no row has two writers.
  parallel_for(context, context.threads(), [&](Index task, int) {
    for (Index token = 0; token < d_out.size(0); ++token) {
      const Index id = ids.data<Index>()[token];
      if (id % context.threads() != task || id == frozen_id) continue;
      simd_of(context).scale(row_of(d_out, token), 1, row_of(d_table, id), hidden, true);
    }
  });
}

void head_cross_entropy(Context& context, const Tensor& input, const Head& head,
                        const Targets& targets, const Tensor& losses,
                        const HeadGradients& gradients) {
  const Index tokens = input.size(0), hidden = input.size(1), vocabulary = head.weight.size(0);
  check_ids(context, "targets", targets.ids, kNoTarget, vocabulary);
  Arena& workspace = context.workspace();
  const Arena::Scope scope(workspace);
  const Tensor& scored = targets.scored;
  turnout::fill(context, losses, 0);
  if (gradients.input && scored.size(0) < tokens) turnout::fill(context, gradients.input, 0);
  if (gradients.weight && scored.size(0) == 0 && gradients.write == Write::overwrite)
    turnout::fill(context, gradients.weight, 0);

  const Index room = tokens_per_block(tokens, vocabulary),
              block = even_piece(scored.size(0), room, 1);
  for (Index first = 0; first < scored.size(0); first += block) {
    const Arena::Scope block_scope(workspace);
    const Index count = std::min(block, scored.size(0) - first);
    const auto buffer = [&](std::string_view name, DType dtype, Index columns) {
      return workspace.allocate(name, dtype, {room, columns}).slice(0, 0, count);
    };
    const Tensor picks = scored.slice(0, first, count);
    const Tensor rows = buffer("head.rows", input.dtype(), hidden);
    const Tensor logits = buffer("head.logits", DType::f32, vocabulary);
    const Tensor d_logits = gradients.input && is_bf16(input)
                                ? buffer("head.d_logits", DType::bf16, vocabulary)
                                : logits;
    turnout::gather_rows(context, input, picks, rows);
    const bool is_capped = head.soft_cap > 0;
    const Tensor products = is_capped ? buffer("head.products", DType::f32, vocabulary) : logits;
    turnout::matmul(context, rows, head.weight.transposed(), products);
    if (is_capped) turnout::pointwise_forward(context, head.capping(), {products}, logits);
    parallel_rows(context, {count, vocabulary}, [&](Index row, Index, int) {
      const Index token = picks.data<Index>()[row];
      const float weight =
          gradients.token_weights ? gradients.token_weights.data<float>()[token] : 1;
      losses.data<float>()[token] = cross_entropy(
          simd_of(context), logits.row<float>(row), vocabulary, targets.ids.data<Index>()[token],
          head.logit_scale, gradients.scale * weight,
          gradients.input ? row_of(d_logits, row) : Row(nullptr));
    });
    if (!gradients.input) continue;
    if (is_capped)
      turnout::pointwise_backward(context, head.capping(), {products}, d_logits, {d_logits});
    const Tensor d_rows = buffer("head.d_rows", DType::f32, hidden);
    turnout::matmul(context, d_logits, head.weight, d_rows);
    parallel_rows(context, {count, hidden}, [&](Index row, Index, int) {
      simd_of(context).scale(row_of(d_rows, row), 1,
                             row_of(gradients.input, picks.data<Index>()[row]), hidden, false);
    });
    if (!gradients.weight) continue;
    const Write write = first == 0 ? gradients.write : Write::accumulate;
    gradients.runs.empty()
        ? turnout::matmul(context, d_logits.transposed(), rows, gradients.weight, write)
        : multiply_head_runs(context, d_logits, rows, gradients, write);
  }
}

}  // namespace turnout::cpu
