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
  /// The context-parallel size. Runs of so many neighbouring ranks split each micro-batch's tokens.
  /// It is folded onto the mesh's batch axes, and has no effect on where parameters are.
  Index context = 1;
  /// The copies of other ranks' experts that a rank has room for, in each layer.
  Index expert_copies = 0;

  Index stage_ranks() const { return mesh.size(batch_axes()); }
  /// The data-parallel size: how many micro-batches a stage's ranks work on side by side.
  Index data_parallel_size() const { return stage_ranks() / context; }
  Index stage_of(Index rank) const { return mesh.index(rank, Axis::stage); }
  /// A rank's position in its context-parallel group.
  Index context_index(Index rank) const { return rank % context; }
  /// Gradient accumulation steps: batch / (microbatch · data-parallel size), both in sequences.
  Index microbatches_in(Index batch, Index microbatch) const {
    return batch / microbatch / data_parallel_size();
  }
  /// Which of a step's micro-batches a rank's `nth` is. They are dealt out in turn.
  Index microbatch_of(Index rank, Index nth) const {
    return nth * data_parallel_size() + mesh.index(rank, batch_axes()) / context;
  }
};

}  // namespace turnout
