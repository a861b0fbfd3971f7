#pragma once

#include "parallel/sharding.h"
#include "schedule/pipeline.h"

namespace turnout {

/// How tokens reach other ranks' experts: only the ranks that they are routed to, or all ranks.
enum class Dispatcher : std::uint8_t { all_to_all, all_gather };

/// How work is spread over ranks. The default is one process.
struct Layout {
  Mesh mesh{};
  ShardingRules sharding{};
  Dispatcher dispatcher = Dispatcher::all_to_all;
  Pipeline pipeline{};
  /// Beside a GPU, the routed experts are in the host's memory, and compute on its cores.
  bool experts_on_host = false;

  /// The data-parallel size: the ranks of a stage, each of which has its own micro-batches.
  Index data_parallel_size() const { return mesh.size(batch_axes()); }
  Index stage_of(Index rank) const { return mesh.index(rank, Axis::stage); }
  /// Gradient accumulation steps: batch / (microbatch · data-parallel size), both in sequences.
  Index microbatches_in(Index batch, Index microbatch) const {
    return batch / microbatch / data_parallel_size();
  }
  /// Which of a step's micro-batches a rank's `nth` is. They are dealt out in turn.
  Index microbatch_of(Index rank, Index nth) const {
    return nth * data_parallel_size() + mesh.index(rank, batch_axes());
  }
};

}  // namespace turnout
