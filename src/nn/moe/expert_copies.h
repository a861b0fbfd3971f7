#pragma once

#include <map>
#include <optional>

#include "nn/moe/token_dispatcher.h"
#include "nn/pass.h"
#include "parallel/expert_balance.h"

namespace turnout {

/// How a layer's experts are split, with room for up to `copies` on each rank that has experts.
ExpertSplit split_with_copies(const Parameters& parameters, Index layer, Index experts,
                              Index copies);

/// The copies of busy experts that one training step uses, and the routes that go to them. A rank
/// numbers its copies after its own experts, and computes with them all as one stack.
/// runtime/expert_sharing.h moves their weights and gradients.
class ExpertCopies {
 public:
  struct Layer {
    ExpertSplit split;
    Index cost;  // As in CopyLimits, but for the routes of all expert-parallel groups together.
    std::vector<ExpertCopy> copies{};
    Index pieces = 0;  // The rows of its table that are in use.
  };

  void add(const Layer& layer) { layers_.emplace(layer.split.layer, layer); }
  /// Call it after the last `add`.
  void allocate(Arena& arena);
  const std::map<Index, Layer>& layers() const { return layers_; }

  /// `counts` is [blocks, experts]: the routes of the step before, with those that were dropped.
  void plan(Context& context, std::span<const Index> counts, const RoutingOptions& routing);

  /// The layer, if the pass sends routes to copies in it, and otherwise null. Only training does,
  /// so a model's score does not depend on the step before. A dry run assumes that all layers do.
  const Layer* used_in(const Pass& pass, Index layer) const;
  /// Returns i64 [tokens, top_k] in the transient arena: each route's place, as ExpertSplit numbers
  /// them. It follows from the plan, the expert and the token's index in the step.
  Tensor places_of(const Pass& pass, const Layer& layer, const Tensor& chosen) const;

 private:
  std::map<Index, Layer> layers_;
  Tensor tables_;  // i64 [blocks, the most pieces, 2], for `place_routes`.
};

}  // namespace turnout
