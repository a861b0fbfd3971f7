#include "backend/cpu/gemm/projection.h"

#include <algorithm>

#include "backend/cpu/views.h"

namespace turnout::cpu {
namespace {

bool is_all_bf16(const Tensor& input, const Projection& projection, const Tensor& low_rank) {
  return is_bf16(input) && projection.weight.dtype() == DType::bf16 &&
         (!projection.lora_b || (is_bf16(low_rank) && is_bf16(projection.lora_b)));
}

}  // namespace

GroupedProjection::GroupedProjection(Context& context, const Groups& groups, const RowSource& input,
                                     const Projection& projection, const Tensor& low_rank,
                                     Index sides)
    : context_(context),
      groups_(groups),
      input_(input),
      projection_(projection),
      low_rank_(low_rank),
      gemm_(context, is_all_bf16(input.matrix, projection, low_rank),
            projection.weight.size(1) / sides, sides, projection.lora_b ? low_rank.size(1) : 0,
            projection.weight.is_quantized()) {}

void GroupedProjection::reduce_rank() const {
  if (!projection_.lora_a) return;
  GroupedProjection(context_, groups_, input_, {projection_.lora_a}, {})
      .scale_into(low_rank_, projection_.lora_scale);
}

GemmProblem GroupedProjection::problem_of(Index group, Index first_row) const {
  const Index end = groups_.first(group + 1),
              first = std::clamp(first_row, groups_.first(group), end);
  GemmProblem gemm{first,
                   end - first,
                   {operand_of(input_.matrix, 0, input_.picks.data<Index>()).from(first, 0),
                    {},
                    input_.matrix.size(1)}};
  if (projection_.weight.is_quantized()) {
    gemm.base.quantized = {&projection_.weight, group};
  } else {
    gemm.base.right = operand_of(projection_.weight.dense(), group);
  }
  if (projection_.lora_b) {
    gemm.extra = {operand_of(low_rank_).from(first, 0), operand_of(projection_.lora_b, group),
                  low_rank_.size(1)};
  }
  return gemm;
}

void GroupedProjection::run(Index first_row, const Epilogue& epilogue) const {
  gemm_.run(groups_.count(), [&](Index group) { return problem_of(group, first_row); }, epilogue);
}

void GroupedProjection::run_into(const Tensor& out, Write write) const {
  gemm_.run_into(groups_.count(), [&](Index group) { return problem_of(group, 0); }, out, write);
}

void GroupedProjection::scale_into(const Tensor& out, float factor) const {
  if (factor == 1) return run_into(out);
  run(0, {[&](const OutputTile& tile, Index row, float* sums) {
        simd_of(context_).scale(sums, factor, row_of(out, row) + tile.column, tile.columns, false);
      }});
}

}  // namespace turnout::cpu
