#include "backend/cpu/gemm/projection.h"
#include "backend/cpu/groups.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"

namespace turnout::cpu {

namespace {

// The rows of `source` from `first_row` on, transposed for a GEMM that sums over them.
Operand columns_of(const RowSource& source, Index first_row) {
  return operand_of(source.matrix, 0, source.picks.data<Index>()).from(first_row, 0).transposed();
}

}  // namespace

void matmul(Context& context, const Tensor& left, const Tensor& right, const Tensor& out,
            Write write) {
  const Term term{operand_of(left), operand_of(right).transposed(), left.size(1)};
  TiledGemm(context, is_bf16(left) && is_bf16(right), out.size(1))
      .run_into(1, [&](Index) { return GemmProblem{0, left.size(0), term}; }, out, write);
}

void grouped_forward(Context& context, const Tensor& input, const Tensor& weights,
                     const Tensor& offsets, const Tensor& out) {
  const Index rows = input.size(0);
  const Groups groups(context, offsets, rows);
  GroupedProjection(context, groups, {input}, {weights}, {}).run_into(out);
  if (context.is_dry_run() || out.elements() == 0) return;
  parallel_rows(context, {rows - groups.end(), out.size(1)}, [&](Index row, Index, int) {
    clear(row_of(out, groups.end() + row), out.size(1));
  });
}

void grouped_weight_gradient(Context& context, const RowSource& d_out, const RowSource& input,
                             const Tensor& offsets, const Tensor& d_weights, Write write) {
  const Groups groups(context, offsets, (input.picks ? input.picks : input.matrix).size(0));
  if (d_weights.elements() == 0) return;
  const auto problem_of = [&](Index group) {
    const Index first = groups.first(group);
    return GemmProblem{0,
                       d_weights.size(1),
                       {columns_of(d_out, first), columns_of(input, first), groups.rows(group)}};
  };
  TiledGemm(context, is_bf16(d_out.matrix) && is_bf16(input.matrix), d_weights.size(2))
      .run_into(groups.count(), problem_of, d_weights, write);
}

}  // namespace turnout::cpu
