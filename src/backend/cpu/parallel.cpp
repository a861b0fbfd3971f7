#include "backend/cpu/parallel.h"

#include <omp.h>

#include <algorithm>
#include <atomic>

#include "backend/cpu/views.h"
#include "core/numa.h"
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
  const TeamBinding& team = TeamBinding::of_caller(static_cast<int>(threads));
#pragma omp parallel num_threads(threads)
  {
    team.join(omp_get_thread_num());
    work(argument);
  }
}

const OpenMpRuntime own_runtime{run_own_team, omp_get_max_threads, omp_get_num_threads,
                                omp_get_thread_num};
std::atomic<const OpenMpRuntime*> runtime = &own_runtime;
std::atomic<RegionRunner> region_runner = nullptr;

// Each worker is given its first task, so a region with one for each has no contention, and the
// same worker gets the same rows in the next region.
struct Region {
  const OpenMpRuntime& openmp;
  FunctionRef<void(Index, int)> body;
  Index tasks;
  alignas(64) std::atomic<Index> claimed = 0;

  static void work(void* argument) {
    auto& region = *static_cast<Region*>(argument);
    const int worker = region.openmp.thread_number();
    // The team may be smaller than was asked for, as under OMP_THREAD_LIMIT.
    const Index workers = region.openmp.team_size(), tasks = region.tasks;
    for (Index task = worker; task < tasks;
         task = workers < tasks ? workers + region.claimed++ : tasks) {
      region.body(task, worker);
    }
  }
};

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
  query_openmp_of(library);
}

int default_threads() {
  const bool is_chosen = runtime != &own_runtime || is_thread_count_given();
  const int threads = runtime.load()->max_threads();
  return within_core_quota(is_chosen ? threads : std::min(threads, usable_cores()));
}

void set_region_runner(RegionRunner runner) { region_runner = runner; }

void parallel_for(const Context& context, Index tasks, FunctionRef<void(Index, int)> body,
                  const Place& place) {
  if (context.is_dry_run() || tasks <= 0) return;
  if (const RegionRunner runner = region_runner; runner != nullptr)
    return runner(place, tasks, [&](Index task) { body(task, 0); });
  if (tasks == 1 || context.threads() == 1) {
    for (Index task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  Region region{*runtime, body, tasks};
  region.openmp.run_team(Region::work, &region, context.threads(), 0);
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
