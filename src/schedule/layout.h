#pragma once

#include "parallel/sharding.h"
#include "schedule/pipeline.h"

namespace turnout {

/// How tokens reach other ranks' experts: only where they are needed, or everywhere.
enum class Dispatcher : std::uint8_t { all_to_all, all_gather };

/// How work is spread over ranks. The default is one process.
struct Layout {
  Mesh mesh{};
  ShardingRules sharding{};
  Dispatcher dispatcher = Dispatcher::all_to_all;
  Pipeline pipeline{};

  /// The ranks of a stage, each of which has its own micro-batches.
  Index batch_shares() const { return mesh.size(batch_axes()); }
  Index stage_of(Index rank) const { return mesh.index(rank, Axis::stage); }
  /// How many each rank has in a step, given the sequences in the step and in one of them.
  Index microbatches_in(Index batch, Index microbatch) const {
    return batch / microbatch / batch_shares();
  }
  /// Which of a step's micro-batches a rank's `nth` is. They are dealt out in turn.
  Index microbatch_of(Index rank, Index nth) const {
    return nth * batch_shares() + mesh.index(rank, batch_axes());
  }
};

}  // namespace turnout
