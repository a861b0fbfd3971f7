#include <bit>

#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"

namespace turnout::cpu {

void apply_mask(Context& context, const DropoutMask& mask, const Tensor& input, const Tensor& out,
                Write write) {
  const Index width = input.size(1);
  const MaskDraws draws = mask.draws(width);
  const Arena::Scope scope(context.workspace());
  const Tensor scratch =
      worker_scratch(context, "dropout", draws.draws_per_token * MaskDraws::kColumns);
  parallel_rows(context, {input.size(0), width}, [&](Index row, Index, int worker) {
    const Index token = mask.row_token ? mask.row_token.data<Index>()[row] : row;
    const Index token_index = mask.token_indices.data<Index>()[token];
    auto* values = scratch.row<float>(worker);
    simd_of(context).scale(row_of(input, row), 1, values, width, false);
    // Clearing bits needs no branch, which would be mispredicted for each dropped element.
    for (Index column = 0; column < width; column += MaskDraws::kColumns) {
      const std::uint64_t drawn = draws.draw(token_index, column);
      for (int i = 0; i < MaskDraws::kColumns; ++i) {
        const std::uint32_t kept_bits = -static_cast<std::uint32_t>(draws.keeps(drawn, i));
        values[column + i] =
            std::bit_cast<float>(std::bit_cast<std::uint32_t>(values[column + i]) & kept_bits);
      }
    }
    simd_of(context).scale(values, 1, row_of(out, row), width, write == Write::accumulate);
  });
}

}  // namespace turnout::cpu
