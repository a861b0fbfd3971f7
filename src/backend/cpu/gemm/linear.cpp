#include <array>

#include "backend/cpu/gemm/projection.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"

namespace turnout::cpu {

void project(Context& context, const Projection& projection, const Tensor& bias,
             const Tensor& input, const Tensor& low_rank, const Tensor& out, Write write) {
  const Index rows = input.size(0);
  std::array<Index, 2> offsets{0, rows};
  const Groups all(context, {offsets.data(), DType::i64, {2}}, rows);
  const GroupedProjection gemm(context, all, {input}, projection, low_rank);
  gemm.reduce_rank();
  if (!bias) return gemm.run_into(out, write);
  gemm.run(0, {[&](const OutputTile& tile, Index row, float* sums) {
             simd_of(context).scale(bias.data<float>() + tile.column, 1, sums, tile.columns, true);
             simd_of(context).scale(sums, 1, row_of(out, row) + tile.column, tile.columns,
                                    write == Write::accumulate);
           }});
}

void sum_columns(Context& context, const Tensor& d_out, const Tensor& d_bias, Write write) {
  const Arena::Scope scope(context.workspace());
  const auto blocks = RowBlocks::for_sums(d_out.size(0), d_out.size(1));
  const BlockSums sums(context, blocks, d_out.size(1));
  parallel_rows(context, blocks, [&](Index row, Index, int) {
    simd_of(context).scale(row_of(d_out, row), 1, sums.for_row(row), d_out.size(1), true);
  });
  sums.add_up(d_bias, write);
}

}  // namespace turnout::cpu
