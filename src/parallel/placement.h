#pragma once

#include "parallel/box.h"
#include "parallel/sharding.h"

namespace turnout {

/// A rank's part of a dimension of this size that these axes split.
Range slice_of(const Mesh& mesh, Index rank, Index size, const Axes& axes);

/// How many whole experts each position on the `expert` axis has, if that is the major axis of the
/// spec's first dimension; else 0.
Index experts_per_rank(const Mesh& mesh, Index experts, const PartitionSpec& spec);

/// Where one tensor lives. Each rank of its stage has three parts of it, each within the last:
///   used    what it computes with: the whole tensor, or under expert parallelism its own experts
///   stored  what it keeps between uses: its FSDP shard (ZeRO-3)
///   owned   what it alone updates and saves: its share among that shard's replicas (ZeRO-1)
class Placement {
 public:
  Placement() = default;
  /// With `is_expert_parallel`, a rank computes with its own experts only.
  Placement(const Mesh& mesh, const Shape& shape, PartitionSpec spec, Index stage,
            bool is_expert_parallel);

  bool is_on(Index rank) const { return mesh_.index(rank, Axis::stage) == stage_; }
  Index stage() const { return stage_; }

  Box used(Index rank) const;
  Box stored(Index rank) const;
  /// As positions within the stored part.
  Range owned(Index rank) const;
  /// The positions of `owned` whose offsets in the whole tensor are in this range.
  Range owned_among(Index rank, Range offsets) const;

  /// Ranks whose stored parts make up the used part.
  const Axes& gathered_over() const { return gathered_over_; }
  Index shard_count() const { return mesh_.size(gathered_over_); }
  std::vector<Index> shard_group_of(Index rank) const { return mesh_.group(rank, gathered_over_); }
  /// Ranks whose owned parts make up the stored part.
  const Axes& replicated_over() const { return replicated_over_; }
  Index replicas() const { return mesh_.size(replicated_over_); }
  std::vector<Index> replicas_of(Index rank) const { return mesh_.group(rank, replicated_over_); }
  /// All the ranks of its pipeline stage.
  Range ranks() const;

  bool operator==(const Placement&) const = default;

 private:
  Mesh mesh_;
  Shape shape_;
  PartitionSpec spec_;
  Index stage_ = 0, experts_per_rank_ = 0;
  Axes gathered_over_, replicated_over_;
};

}  // namespace turnout
