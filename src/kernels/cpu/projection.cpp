#include "kernels/cpu/projection.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/views.h"

namespace turnout::cpu {
namespace {

bool is_all_bf16(const Tensor& input, const Projection& projection, const Tensor& low_rank) {
  return is_bf16(input) && is_bf16(projection.weight) &&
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
      product_(context, is_all_bf16(input.matrix, projection, low_rank),
               projection.weight.size(1) / sides, sides) {}

void GroupedProjection::reduce_rank() const {
  if (!projection_.lora_a) return;
  GroupedProjection(context_, groups_, input_, {projection_.lora_a}, {})
      .run_into(low_rank_, projection_.lora_scale);
}

void GroupedProjection::run(Index first_row, Finish finish) const {
  const auto start = [&](Index g) {
    return std::clamp(first_row, groups_.first(g), groups_.first(g + 1));
  };
  const auto extent = [&](Index g) {
    return GroupExtent{groups_.first(g + 1) - start(g), input_.matrix.size(1)};
  };
  product_.run(groups_.count(), extent, [&](const TileTask& task) {
    const Index first = start(task.group);
    const Term base{operand_of(input_.matrix, 0, input_.picks.data<Index>()).from(first, 0),
                    operand_of(projection_.weight, task.group), task.depth};
    const auto epilogue = [&](Index at, const Tile& sums) {
      for (Index i = 0; i < sums.rows; ++i) finish(task, first + at + i, sums.row(i));
    };
    if (!projection_.lora_b || low_rank_.size(1) == 0) return task.multiply({&base, 1}, epilogue);
    const Term adapter{operand_of(low_rank_).from(first, 0),
                       operand_of(projection_.lora_b, task.group), low_rank_.size(1)};
    task.multiply(std::array{base, adapter}, epilogue);
  });
}

void GroupedProjection::run_into(const Tensor& out, float factor) const {
  run(0, [&](const TileTask& task, Index row, float* sums) {
    context_.simd().scale(sums, factor, row_of(out, row) + task.column, task.columns, false);
  });
}

}  // namespace turnout::cpu
