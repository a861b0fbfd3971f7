#include "backend/cpu/gemm/tiles.h"

#include "backend/cpu/gemm/decoding.h"
#include "backend/cpu/gemm/partition.h"
#include "backend/cpu/parallel.h"

namespace turnout::cpu {
namespace {

// An output of this size would leave the cache before it is read, so it gets non-temporal stores.
constexpr Index kNonTemporalBytes = Index{16} << 20;

}  // namespace

TiledGemm::TiledGemm(Context& context, bool all_bf16, Index columns, Index sides, Index extra_depth,
                     bool dequantizes)
    : context_(context),
      kernel_(simd_of(context).micro_kernel(all_bf16)),
      columns_(columns),
      sides_(sides),
      extra_depth_(extra_depth),
      dequantizes_(dequantizes) {}

void TiledGemm::run(Index groups, ProblemOf problem_of, const Epilogue& epilogue) const {
  TileJob job{.simd = simd_of(context_),
              .kernel = kernel_,
              .columns = columns_,
              .sides = sides_,
              .extra_depth = extra_depth_,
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
              .extra_depth = extra_depth_,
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
  const Tensor scratch = worker_scratch(context_, "packed tiles",
                                        tile_scratch_floats(kernel_, extra_depth_, dequantizes_));
  if (context_.is_dry_run()) return;

  job.groups.reserve(groups);
  for (Index number = 0; number < groups; ++number) {
    GemmProblem& group = job.groups.emplace_back(problem_of(number));
    if (job.accumulates && group.base.depth + group.extra.depth == 0) group.rows = 0;
  }
  if (context_.is_decoding() && can_stream(job)) return stream_weights(context_, job, scratch);

  const Partition partition(job, context_.threads());
  parallel_for(context_, partition.spans(), [&](Index number, int worker) {
    Partition::Span span = partition.span(number);
    work_on_tiles(job, [&] { return partition.take_tile(span); }, scratch.row<float>(worker));
  });
}

}  // namespace turnout::cpu
