#include "backend/cpu/gemm/tiles.h"

#include <algorithm>

#include "backend/cpu/gemm/decoding.h"
#include "backend/cpu/gemm/tile_worker.h"
#include "backend/cpu/parallel.h"

namespace turnout::cpu {
namespace {

// The size of a packed block of the right operand, which shares L2 with the next one, unpacked.
constexpr Index kPackedWords = Index{64} << 10;
// A task with this many rows amortises packing its right operand.
constexpr Index kEnoughRows = 264;
// Several tasks for each thread keep the last one to finish short.
constexpr Index kTasksPerThread = 4;
// An output of this size would leave the cache before it is read, so it gets non-temporal stores.
constexpr Index kNonTemporalBytes = Index{16} << 20;

Index rows_per_task(Index rows, Index strip_rows, double row_cost, double total_cost, int threads) {
  const double rows_per_thread = total_cost / threads / row_cost;
  const double wanted = std::max(rows_per_thread / kTasksPerThread,
                                 std::min<double>(rows_per_thread + 1, kEnoughRows));
  const auto most = static_cast<Index>(
      std::clamp(wanted, 2.0 * static_cast<double>(strip_rows), double{kMostTaskRows}));
  return even_piece(rows, threads == 1 ? kMostTaskRows : most, strip_rows);
}

}  // namespace

TiledGemm::TiledGemm(Context& context, bool all_bf16, Index columns, Index sides, bool dequantizes)
    : context_(context),
      kernel_(simd_of(context).micro_kernel(all_bf16)),
      columns_(columns),
      sides_(sides),
      dequantizes_(dequantizes) {}

Index TiledGemm::block_columns(Index depth) const {
  const Index words = std::max<Index>(kernel_.words(block_depth(kernel_, depth)), 1);
  const Index fitting = std::min(kPackedWords / words, kMostBlockColumns) / sides_;
  const Index panel = kernel_.panel_columns;
  return even_piece(columns_, std::max(fitting / panel * panel, panel), panel);
}

void TiledGemm::run(Index groups, ProblemOf problem_of, const Epilogue& epilogue) const {
  TileJob job{.simd = simd_of(context_),
              .kernel = kernel_,
              .columns = columns_,
              .sides = sides_,
              .epilogue = &epilogue};
  run(groups, problem_of, job);
}

void TiledGemm::run_into(Index groups, ProblemOf problem_of, const Tensor& out, Write write) const {
  const auto is_aligned = [](auto bytes) { return bytes % 64 == 0; };
  const Index size = size_of(out.dtype());
  TileJob job{.simd = simd_of(context_),
              .kernel = kernel_,
              .columns = columns_,
              .sides = sides_,
              .out = out,
              .accumulates = write == Write::accumulate};
  // A non-temporal store to part of a cache line would be slow.
  job.is_non_temporal = !job.accumulates && out.bytes() >= kNonTemporalBytes &&
                        is_aligned(kernel_.panel_columns * size) &&
                        is_aligned(std::bit_cast<std::uintptr_t>(out.data())) &&
                        is_aligned(out.stride(0) * size) &&
                        is_aligned(out.stride(out.ndim() - 2) * size);
  run(groups, problem_of, job);
}

void TiledGemm::run(Index groups, ProblemOf problem_of, TileJob& job) const {
  const Arena::Scope scope(context_.workspace());
  const Tensor scratch =
      worker_scratch(context_, "packed tiles", tile_scratch_floats(kernel_, dequantizes_));
  if (context_.is_dry_run()) return;

  const auto row_cost = [&](const GemmProblem& group, Index columns) {
    return static_cast<double>(columns) * static_cast<double>(group.base.depth + 1);
  };
  double total_cost = 0;
  job.groups.reserve(groups);
  for (Index number = 0; number < groups; ++number) {
    GemmProblem& group = job.groups.emplace_back(problem_of(number));
    if (job.accumulates && group.base.depth + group.extra.depth == 0) group.rows = 0;
    total_cost += static_cast<double>(group.rows) * row_cost(group, columns_);
  }
  if (context_.is_decoding() && can_stream(job)) return stream_weights(context_, job, scratch);

  for (Index number = 0; number < groups && columns_ > 0; ++number) {
    const GemmProblem& group = job.groups[number];
    const Index most_columns = block_columns(group.base.depth);
    const Index most_rows = rows_per_task(group.rows, kernel_.strip_rows,
                                          row_cost(group, std::min(most_columns, columns_)),
                                          total_cost, context_.threads());
    for (Index row = 0; row < group.rows; row += most_rows) {
      for (Index column = 0; column < columns_; column += most_columns) {
        const Index columns = std::min(most_columns, columns_ - column);
        job.tasks.push_back({number, row, std::min(most_rows, group.rows - row), column, columns,
                             round_up(columns, kernel_.panel_columns)});
      }
    }
  }
  // The costliest tasks start first, which leaves the small ones to even out the end.
  std::ranges::stable_sort(job.tasks, std::greater{}, [&](const TileTask& task) {
    return task.rows * task.columns * job.groups[task.group].base.depth;
  });

  parallel_workers(context_, std::ssize(job.tasks), [&](TaskQueue& queue, int worker) {
    work_on_tiles(job, queue, scratch.row<float>(worker));
  });
}

}  // namespace turnout::cpu
