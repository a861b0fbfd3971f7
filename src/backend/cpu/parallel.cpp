#include "backend/cpu/parallel.h"

#include <omp.h>

#include <algorithm>
#include <atomic>

#include "backend/cpu/views.h"
#include "core/system.h"

namespace turnout::cpu {

namespace {

// The two entry points that we use. GCC's, LLVM's and Intel's runtimes all export both.
struct OpenMpRuntime {
  void (*run_team)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  int (*max_threads)();
};

void run_own_team(void (*work)(void*), void* argument, unsigned threads, unsigned /*flags*/) {
#pragma omp parallel num_threads(threads)
  work(argument);
}

const OpenMpRuntime own_runtime{run_own_team, omp_get_max_threads};
std::atomic<const OpenMpRuntime*> runtime = &own_runtime;

struct SharedLoop {
  FunctionRef<void(Index, int)> body;
  Index tasks;
  std::atomic<Index> next_task = 0;
  std::atomic<int> next_worker = 0;

  static void work(void* argument) {
    auto& loop = *static_cast<SharedLoop*>(argument);
    const int worker = loop.next_worker++;
    for (Index task = 0; (task = loop.next_task++) < loop.tasks;) loop.body(task, worker);
  }
};

}  // namespace

void adopt_openmp_of(const char* library) {
  const OpenMpRuntime found{
      reinterpret_cast<decltype(found.run_team)>(find_loaded_symbol(library, "GOMP_parallel")),
      reinterpret_cast<int (*)()>(find_loaded_symbol(library, "omp_get_max_threads"))};
  if (found.run_team == nullptr || found.max_threads == nullptr) return;
  static const OpenMpRuntime shared = found;
  runtime = &shared;
}

int default_threads() { return within_core_quota(runtime.load()->max_threads()); }

void parallel_for(const Context& context, Index tasks, FunctionRef<void(Index, int)> body) {
  if (context.is_dry_run()) return;
  SharedLoop loop{body, tasks};
  if (tasks <= 1 || context.threads() == 1) return SharedLoop::work(&loop);
  runtime.load()->run_team(SharedLoop::work, &loop, context.threads(), 0);
}

// A block has enough work to be worth scheduling, and enough rows that the partial sums stay small.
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
      simd_of(context_).scale(sums_.row<float>(block) + first, 1, sums, count, true);
    }
    simd_of(context_).scale(sums, 1, row_of(total, 0) + first, count, write == Write::accumulate);
  });
}

}  // namespace turnout::cpu
