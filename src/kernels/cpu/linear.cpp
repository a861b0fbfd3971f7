#include "kernels/linear.h"

#include <array>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/projection.h"
#include "kernels/cpu/views.h"

namespace turnout {

using namespace cpu;

Projection transposed(const Projection& projection) {
  if (!projection.lora_a) return {projection.weight.transposed()};
  return {projection.weight.transposed(), projection.lora_b.transposed(),
          projection.lora_a.transposed(), projection.lora_scale};
}

void project(Context& context, const Projection& projection, const Tensor& bias,
             const Tensor& input, const Tensor& low_rank, const Tensor& out, Write write) {
  const Index rows = input.size(0);
  check_rows("input", input, {rows, input.size(1)});
  check_rows("out", out, {rows, out.size(1)});
  check_projection("weight", projection, {1, out.size(1), input.size(1)}, low_rank, rows);
  if (bias) check_dense("bias", bias, DType::f32, {out.size(1)});
  std::array<Index, 2> offsets{0, rows};
  const Groups all(context, {offsets.data(), DType::i64, {2}}, rows);
  const GroupedProjection product(context, all, {input}, projection, low_rank);
  product.reduce_rank();
  if (!bias) return product.run_into(out, write);
  product.run(0, {[&](const TileTask& task, Index row, float* sums) {
                context.simd().scale(bias.data<float>() + task.column, 1, sums, task.columns, true);
                context.simd().scale(sums, 1, row_of(out, row) + task.column, task.columns,
                                     write == Write::accumulate);
              }});
}

void sum_columns(Context& context, const Tensor& d_out, const Tensor& d_bias, Write write) {
  check_rows("d_out", d_out, {d_out.size(0), d_bias.size(0)});
  const Arena::Scope scope(context.workspace());
  const RowBlocks blocks(d_out.size(0), d_out.size(1));
  const BlockSums sums(context, blocks, d_out.size(1));
  parallel_rows(context, blocks, [&](Index row, Index, int) {
    context.simd().scale(row_of(d_out, row), 1, sums.for_row(row), d_out.size(1), true);
  });
  sums.add_up(d_bias, write);
}

}  // namespace turnout
