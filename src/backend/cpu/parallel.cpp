#include "backend/cpu/parallel.h"

#include <omp.h>

#include <algorithm>
#include <atomic>

#include "backend/cpu/views.h"
#include "core/system.h"

namespace turnout::cpu {

namespace {

// The entry points that we use. GCC's, LLVM's and Intel's runtimes all export them.
struct OpenMpRuntime {
  void (*run_team)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  int (*max_threads)();
  int (*team_size)();
  int (*thread_number)();
};

void run_own_team(void (*work)(void*), void* argument, unsigned threads, unsigned /*flags*/) {
#pragma omp parallel num_threads(threads)
  work(argument);
}

const OpenMpRuntime own_runtime{run_own_team, omp_get_max_threads, omp_get_num_threads,
                                omp_get_thread_num};
std::atomic<const OpenMpRuntime*> runtime = &own_runtime;
std::atomic<RegionRunner> region_runner = nullptr;

struct Region {
  const OpenMpRuntime& openmp;
  FunctionRef<void(TaskQueue&, int)> body;
  Index tasks;
  alignas(64) std::atomic<Index> claimed = 0;

  // The team may be smaller than was asked for, as under OMP_THREAD_LIMIT.
  static void work(void* argument) {
    auto& region = *static_cast<Region*>(argument);
    const int worker = region.openmp.thread_number();
    TaskQueue queue(region.tasks, region.openmp.team_size(), worker, region.claimed);
    if (worker < region.tasks) region.body(queue, worker);
  }
};

void run_alone(Index first, Index end, FunctionRef<void(TaskQueue&, int)> body) {
  std::atomic<Index> claimed = first;
  TaskQueue queue(end, 1, first, claimed);
  body(queue, 0);
}

}  // namespace

void adopt_openmp_of(const char* library) {
  const auto getter = [&](const char* name) {
    return reinterpret_cast<int (*)()>(find_loaded_symbol(library, name));
  };
  const OpenMpRuntime found{
      reinterpret_cast<decltype(found.run_team)>(find_loaded_symbol(library, "GOMP_parallel")),
      getter("omp_get_max_threads"), getter("omp_get_num_threads"), getter("omp_get_thread_num")};
  if (found.run_team == nullptr || found.max_threads == nullptr) return;
  static const OpenMpRuntime shared = found;
  runtime = &shared;
}

int default_threads() { return within_core_quota(runtime.load()->max_threads()); }

void set_region_runner(RegionRunner runner) { region_runner = runner; }

void parallel_workers(const Context& context, Index tasks, FunctionRef<void(TaskQueue&, int)> body,
                      const Place& place) {
  if (context.is_dry_run() || tasks <= 0) return;
  if (const RegionRunner runner = region_runner; runner != nullptr) {
    if (context.threads() == 1) return runner(place, 1, [&](Index) { run_alone(0, tasks, body); });
    return runner(place, tasks, [&](Index task) { run_alone(task, task + 1, body); });
  }
  if (tasks == 1 || context.threads() == 1) return run_alone(0, tasks, body);
  Region region{*runtime, body, tasks};
  region.openmp.run_team(Region::work, &region, context.threads(), 0);
}

void parallel_for(const Context& context, Index tasks, FunctionRef<void(Index, int)> body,
                  const Place& place) {
  const auto work = [&](TaskQueue& queue, int worker) {
    for (Index task = queue.first(); task >= 0; task = queue.claim()) body(task, worker);
  };
  parallel_workers(context, tasks, work, place);
}

// Every thread gets the same number of runs, and more than one only if they are long.
void parallel_runs(const Context& context, Index tasks, FunctionRef<void(Index, int)> body,
                   const Place& place) {
  constexpr Index kLeastRun = 8, kMostRunsEach = 16;
  const Index threads = context.threads();
  const Index runs =
      std::min(tasks, threads * std::clamp<Index>(tasks / threads / kLeastRun, 1, kMostRunsEach));
  const auto run = [&](Index number, int worker) {
    for (Index task = number * tasks / runs; task < (number + 1) * tasks / runs; ++task)
      body(task, worker);
  };
  parallel_for(context, runs, run, place);
}

RowBlocks::RowBlocks(Index row_count, Index width)
    : rows(row_count), rows_per_block(std::clamp<Index>(4096 / (width + 1), 1, 16)) {}

RowBlocks RowBlocks::for_sums(Index row_count, Index width) {
  RowBlocks blocks(row_count, width);
  blocks.rows_per_block = width > 256 ? 16 : 32;
  return blocks;
}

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
  constexpr Index kColumns = 32;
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
