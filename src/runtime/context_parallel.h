#pragma once

#include "data/token_batch.h"
#include "nn/sequence_split.h"

// Cuts micro-batches into the slices of nn/sequence_split.h.

namespace turnout {

/// A rank's context-parallel group. Without context parallelism it has that rank alone.
class ContextGroup {
 public:
  ContextGroup(Communicator& comm, const Layout& layout, Index rank)
      : comm_(comm), ranks_{rank - layout.context_index(rank), layout.context}, rank_(rank) {}

  bool splits() const { return ranks_.count > 1; }
  std::vector<Index> peers() const;
  /// This rank's tokens among the batch's, which is padded if it has fewer than one for each rank.
  Range slice_of(const TokenBatch& batch) const;

  struct Slice {
    TokenBatch own;
    SequenceSplit split;
  };
  /// As `upload_batch` does, it takes as much of the arena for any documents.
  Slice cut(Context& context, Arena& arena, const TokenBatch& batch) const;
  /// Every rank of the group has the whole micro-batch's losses and router counts. This leaves them
  /// on the first, so that they count once.
  void publish_once(Context& context, Index own_routes, PassOutputs& outputs) const;

 private:
  Communicator& comm_;
  Range ranks_;
  Index rank_;
};

}  // namespace turnout
