#include "backend/cuda/rowwise/cross_entropy.h"

#include "backend/cuda/rowwise/host.h"
#include "ops/gemm.h"

namespace turnout::cuda {
namespace {

// Each block of tokens reads the head twice and rewrites its f32 gradient, so blocks should be
// long. These keep the logits within 1.5 GiB: 8,192 tokens up to a vocabulary of 49,152, 4,096 up
// to 98,304, and 2,560 for Qwen's 151,936.
Index most_tokens_per_head_block(Index padded_vocabulary) {
  constexpr Index kMostLogits = Index{3} << 27, kTile = 128;
  return std::clamp<Index>(kMostLogits / padded_vocabulary / kTile * kTile, kTile, 8192);
}

// A matrix of `dtype` whose rows start where those of the f32 `logits` do.
Tensor overlaid_on_logits(const Tensor& logits, DType dtype) {
  const Index width = logits.size(1), room = width * size_of(DType::f32) / size_of(dtype);
  return Tensor(logits.data(), dtype, {logits.size(0), room}, logits.device()).slice(1, 0, width);
}

// cuBLAS keeps its fastest kernels for sizes that are multiples of 8, so the last few rows of an
// odd vocabulary, as Granite's is, get GEMMs of their own. Calls `multiply(first, count)`.
void for_each_vocabulary_part(Index vocabulary, FunctionRef<void(Index, Index)> multiply) {
  const Index whole = vocabulary / kPackElements * kPackElements;
  if (whole > 0) multiply(0, whole);
  if (whole < vocabulary) multiply(whole, vocabulary - whole);
}

template <class... Arguments>
void launch_cross_entropy(const Context& context, const Shape& logits,
                          const Arguments&... arguments) {
  constexpr Index kWidestForAWarp = 2048;
  logits[1] > kWidestForAWarp
      ? launch(context, {logits[0]}, CrossEntropy<kWideLogitThreads>{arguments...})
      : launch(context, {logits[0]}, CrossEntropy<simt::kWarp>{arguments...});
}

}  // namespace

void head_cross_entropy(Context& context, const Tensor& input, const Head& head,
                        const Targets& targets, const Tensor& losses,
                        const HeadGradients& gradients) {
  const Index tokens = input.size(0), hidden = input.size(1), vocabulary = head.weight.size(0);
  require(vocabulary < Index{1} << 30, "a vocabulary of {} is more than a GPU scores", vocabulary);
  // A plan must hold for any number of scored tokens, so a dry run assumes that all are scored.
  const Tensor& scored = context.is_dry_run() ? targets.ids : targets.scored;
  set_bytes(context, losses, 0);
  if (gradients.input && scored.size(0) < tokens) set_bytes(context, gradients.input, 0);
  if (gradients.weight && scored.size(0) == 0 && gradients.write == Write::overwrite) {
    set_bytes(context, gradients.weight, 0);
  }

  Arena& workspace = context.workspace();
  const Arena::Scope scope(workspace);
  // Padded rows stay aligned with an odd vocabulary, as cuBLASLt needs.
  const Index padded = round_up(vocabulary, kPackElements);
  const bool is_capped = head.soft_cap > 0;  // Then the products are kept beside the logits.
  const Index room = std::min(tokens, most_tokens_per_head_block(is_capped ? 2 * padded : padded));
  const Tensor all_rows = workspace.allocate("head.rows", input.dtype(), {room, hidden});
  const Tensor all_logits = workspace.allocate("head.logits", DType::f32, {room, padded});
  const Tensor all_products =
      is_capped ? workspace.allocate("head.products", DType::f32, {room, padded}) : all_logits;
  const Tensor all_d_rows =
      workspace.allocate("head.d_rows", DType::f32, {gradients.input ? room : 0, hidden});

  for (Index first = 0; first < scored.size(0); first += room) {
    const Index count = std::min(room, scored.size(0) - first);
    const Tensor picks = scored.slice(0, first, count), rows = all_rows.slice(0, 0, count);
    const Tensor logits = all_logits.slice(0, 0, count);
    const Tensor padded_d_logits = overlaid_on_logits(logits, input.dtype());
    const Tensor products = all_products.slice(0, 0, count).slice(1, 0, vocabulary);
    turnout::gather_rows(context, input, picks, rows);
    for_each_vocabulary_part(vocabulary, [&](Index from, Index width) {
      turnout::matmul(context, rows, head.weight.slice(0, from, width).transposed(),
                      products.slice(1, from, width));
    });
    if (is_capped)
      turnout::pointwise_forward(context, head.capping(), {products},
                                 logits.slice(1, 0, vocabulary));
    launch_cross_entropy(
        context, logits.shape(), rows_of(logits),
        gradients.input ? rows_of(padded_d_logits) : Rows{}, pointer<Index>(picks),
        pointer<Index>(targets.ids),
        gradients.token_weights ? pointer<float>(gradients.token_weights) : nullptr,
        pointer<float>(losses), tokens, static_cast<int>(vocabulary), head.logit_scale,
        gradients.scale, Gpu::of(context).error_flag());
    if (!gradients.input) continue;
    const Tensor d_logits = padded_d_logits.slice(1, 0, vocabulary);
    if (is_capped)
      turnout::pointwise_backward(context, head.capping(), {products}, d_logits, {d_logits});
    const Tensor d_rows = all_d_rows.slice(0, 0, count);
    for_each_vocabulary_part(vocabulary, [&](Index from, Index width) {
      turnout::matmul(context, d_logits.slice(1, from, width), head.weight.slice(0, from, width),
                      d_rows, from == 0 ? Write::overwrite : Write::accumulate);
    });
    launch_each_cell(
        context, count, ceil_div(hidden, kPackElements),
        ScatterScored{rows_of(d_rows), rows_of(gradients.input), pointer<Index>(picks), tokens});
    if (!gradients.weight) continue;
    const Write write = first == 0 ? gradients.write : Write::accumulate;
    if (!gradients.runs.empty()) {
      multiply_head_runs(context, d_logits, rows, gradients, write);
      continue;
    }
    for_each_vocabulary_part(vocabulary, [&](Index from, Index width) {
      turnout::matmul(context, d_logits.slice(1, from, width).transposed(), rows,
                      gradients.weight.slice(0, from, width), write);
    });
  }
}

}  // namespace turnout::cuda
