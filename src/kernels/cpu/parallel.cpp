#include "kernels/cpu/parallel.h"

#include <omp.h>

#include <algorithm>

#include "core/system.h"
#include "kernels/cpu/views.h"

namespace turnout::cpu {

int default_threads() { return within_core_quota(omp_get_max_threads()); }

void parallel_for(const Context& context, Index tasks, FunctionRef<void(Index, int)> body) {
  if (context.device() == Device::none) return;
#pragma omp parallel for schedule(dynamic) num_threads(context.threads()) if (tasks > 1)
  for (Index task = 0; task < tasks; ++task) body(task, omp_get_thread_num());
}

// Enough work to be worth handing out, and enough rows that partial sums stay small.
RowBlocks::RowBlocks(Index row_count, Index width)
    : rows(row_count), rows_per_block(std::clamp<Index>(16384 / (width + 1), 8, 128)) {}

Tensor worker_scratch(Context& context, std::string_view name, Index floats) {
  return context.workspace().allocate(name, DType::f32,
                                      {context.threads(), round_up(floats, kMostLanes)});
}

BlockSums::BlockSums(Context& context, const RowBlocks& blocks, Index width)
    : context_(context),
      rows_per_block_(blocks.rows_per_block),
      width_(width),
      sums_(context.workspace().allocate("partial sums", DType::f32,
                                         {blocks.count(), round_up(width, kMostLanes)})) {}

float* BlockSums::for_row(Index row) const {
  auto* sums = sums_.row<float>(row / rows_per_block_);
  if (row % rows_per_block_ == 0) std::fill_n(sums, width_, 0.0F);
  return sums;
}

void BlockSums::add_up(const Tensor& total, Write write) const {
  if (!total) return;
  constexpr Index kColumns = 256;
  parallel_for(context_, ceil_div(width_, kColumns), [&](Index task, int /*worker*/) {
    const Index first = task * kColumns;
    const Index count = std::min(kColumns, width_ - first);
    float sums[kColumns] = {};
    for (Index block = 0; block < sums_.size(0); ++block) {
      context_.simd().scale(sums_.row<float>(block) + first, 1, sums, count, true);
    }
    context_.simd().scale(sums, 1, row_of(total, 0) + first, count, write == Write::accumulate);
  });
}

}  // namespace turnout::cpu
