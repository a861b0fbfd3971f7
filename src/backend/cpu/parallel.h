#pragma once

#include <source_location>

#include "backend/cpu/backend.h"
#include "core/function_ref.h"

namespace turnout::cpu {

/// Implements `share_threads_with` of backend/factory.h.
void adopt_openmp_of(const char* library);

/// OMP_NUM_THREADS, PyTorch's count, or else one for each usable core, within the cgroup's quota.
int default_threads();

/// Where a parallel region is opened, which names it in a recording.
using Place = std::source_location;

/// Runs body(task, worker) for each task, in order, on whichever worker is free. The body must not
/// throw, and what it computes must not depend on the worker. Does nothing in a dry run.
void parallel_for(const Context& context, Index tasks, FunctionRef<void(Index, int)> body,
                  const Place& place = Place::current());

/// The same for tasks of equal, small cost. A worker takes a run of them at a time, so that it
/// reads long stretches of memory and seldom touches the queue.
void parallel_runs(const Context& context, Index tasks, FunctionRef<void(Index, int)> body,
                   const Place& place = Place::current());

/// While it is set, it runs each region in place of the threads, by calling run(task) for each
/// task. A benchmark uses it to time work that is cut for more threads than the machine has.
using RegionRunner = void (*)(const Place& place, Index tasks, FunctionRef<void(Index)> run);
void set_region_runner(RegionRunner runner);

/// A partition of rows that follows from the shape alone, so sums taken block by block repeat
/// to the bit with any number of threads.
struct RowBlocks {
  RowBlocks(Index row_count, Index width);
  /// Blocks with enough rows that their partial sums stay small.
  static RowBlocks for_sums(Index row_count, Index width);
  Index count() const { return ceil_div(rows, rows_per_block); }

  Index rows, rows_per_block;
};

/// Runs body(row, block, worker) for each row; a block's rows run in order, on one worker.
template <class Body>
void parallel_rows(const Context& context, const RowBlocks& blocks, const Body& body,
                   const Place& place = Place::current()) {
  const auto run_block = [&](Index block, int worker) {
    const Index first = block * blocks.rows_per_block;
    for (Index row = first; row < first + blocks.rows_per_block && row < blocks.rows; ++row) {
      body(row, block, worker);
    }
  };
  parallel_runs(context, blocks.count(), run_block, place);
}

/// f32 [threads, at least `floats`] from the workspace. No two workers share a cache line.
Tensor worker_scratch(Context& context, std::string_view name, Index floats);

/// One row of f32 partial sums for each block, added up in block order at the end.
class BlockSums {
 public:
  BlockSums(Context& context, const RowBlocks& blocks, Index width);

  /// The sums of the block that holds `row`. Asking for the block's first row clears them.
  float* for_row(Index row) const;
  /// Writes the sum over all blocks to contiguous `total` [width], unless that is absent.
  void add_up(const Tensor& total, Write write) const;

 private:
  const Context& context_;
  Index rows_per_block_, width_;
  Tensor sums_;
};

}  // namespace turnout::cpu
