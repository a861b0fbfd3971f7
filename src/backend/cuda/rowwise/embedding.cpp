#include "backend/cuda/rowwise/embedding.h"

#include <bit>

#include "backend/cuda/rowwise/host.h"

namespace turnout::cuda {

void embed_forward(Context& context, const Tensor& table, const Tensor& ids, const Tensor& out) {
  launch_each_cell(context, out.size(0), ceil_div(out.size(1), kPackElements),
                   EmbedToken{rows_of(table), rows_of(out), pointer<Index>(ids), table.size(0),
                              Gpu::of(context).error_flag()});
}

void embed_backward(Context& context, const Tensor& d_out, const Tensor& ids, Index frozen_id,
                    const Tensor& d_table, Write write) {
  const Index count = d_out.size(0), vocabulary = d_table.size(0);
  require(std::max(count, vocabulary) < Index{1} << 31,
          "{} tokens of a vocabulary of {} are more than a GPU sorts", count, vocabulary);
  if (write == Write::overwrite) set_bytes(context, d_table, 0);
  if (count == 0) return;

  const Arena::Scope scope(context.workspace());
  const auto list = [&] { return take_workspace<std::uint32_t>(context, "tokens by id", count); };
  std::uint32_t *keys = list(), *tokens = list(), *sorted_keys = list(), *sorted_tokens = list();
  launch_each(context, count,
              ListTokenIds{pointer<Index>(ids), vocabulary, frozen_id, keys, tokens,
                           Gpu::of(context).error_flag()});
  const auto bits = static_cast<int>(std::bit_width(static_cast<std::uint32_t>(vocabulary) | 1U));
  launch(context,
         RadixSort{keys, tokens, sorted_keys, sorted_tokens, static_cast<int>(count), bits});

  const Index chunks = ceil_div(count, TokensById::kChunk);
  const Index cells = ceil_div(d_out.size(1), kPackElements);
  const Tensor carried =
      context.workspace().allocate("partial sums", DType::f32, {chunks, cells * kPackElements});
  const TokensById sorted{sorted_keys, sorted_tokens,  count,
                          vocabulary,  rows_of(d_out), rows_of(carried)};
  launch_each_cell(context, chunks - 1, cells, SumCarriedTokens{sorted});
  launch_each_cell(context, count, cells, AddTokenRuns{sorted, rows_of(d_table)});
}

}  // namespace turnout::cuda
