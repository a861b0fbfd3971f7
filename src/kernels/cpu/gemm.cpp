#include "kernels/gemm.h"

#include "kernels/cpu/groups.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/tiles.h"
#include "kernels/cpu/views.h"

namespace turnout {

using namespace cpu;

namespace {

// Indexed by (column, row), from `first_row` on.
Operand columns_of(const RowSource& source, Index first_row) {
  return operand_of(source.matrix, 0, source.picks.data<Index>()).from(first_row, 0).transposed();
}

}  // namespace

void matmul(Context& context, const Tensor& left, const Tensor& right, const Tensor& out,
            Write write) {
  check_rank("left", left, 2);
  check_operand("left", left, left.shape());
  check_operand("right", right, {left.size(1), right.size(1)});
  check_rows("out", out, {left.size(0), right.size(1)});
  TiledProduct(context, is_bf16(left) && is_bf16(right), out.size(1))
      .run(
          1, [&](Index) { return GroupExtent{left.size(0), left.size(1)}; },
          [&](const TileTask& task) {
            task.multiply_into(operand_of(left), operand_of(right).transposed(), row_of(out, 0),
                               out.stride(0), write);
          });
}

void cpu::grouped_forward(Context& context, const Tensor& input, const Tensor& weights,
                          const Tensor& offsets, const Tensor& out) {
  const Index rows = input.size(0);
  const Groups groups(context, offsets, rows);
  TiledProduct(context, is_bf16(input) && is_bf16(weights), out.size(1))
      .run(
          groups.count(), [&](Index g) { return GroupExtent{groups.rows(g), input.size(1)}; },
          [&](const TileTask& task) {
            const Index first = groups.first(task.group);
            task.multiply_into(operand_of(input).from(first, 0), operand_of(weights, task.group),
                               row_of(out, first), out.stride(0), Write::overwrite);
          });
  if (context.device() == Device::none || out.elements() == 0) return;
  parallel_rows(context, {rows - groups.end(), out.size(1)}, [&](Index row, Index, int) {
    clear(row_of(out, groups.end() + row), out.size(1));
  });
}

void cpu::grouped_weight_gradient(Context& context, const RowSource& d_out, const RowSource& input,
                                  const Tensor& offsets, const Tensor& d_weights, Write write) {
  const Groups groups(context, offsets, (input.picks ? input.picks : input.matrix).size(0));
  if (d_weights.elements() == 0) return;
  TiledProduct(context, is_bf16(d_out.matrix) && is_bf16(input.matrix), d_weights.size(2))
      .run(
          groups.count(), [&](Index g) { return GroupExtent{d_weights.size(1), groups.rows(g)}; },
          [&](const TileTask& task) {
            const Index first = groups.first(task.group);
            task.multiply_into(columns_of(d_out, first), columns_of(input, first),
                               row_of(d_weights, task.group), d_weights.stride(1), write);
          });
}

}  // namespace turnout
