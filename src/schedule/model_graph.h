#pragma once

#include <set>

#include "schedule/pipeline.h"

namespace turnout {

/// What is computed again in place of being saved. Neither choice changes a bit of the results.
struct Remat {
  double save_factor = 2;
  bool layers = false;
};

/// As much of a model and its layout as schedules depend on.
struct ModelGraph {
  Index layers = 0, mtp_depth = 0;
  Pipeline pipeline{};
  Remat remat{};
  std::set<Index> expert_parallel_layers{};  // Layers whose tokens go to other ranks' experts.
  std::set<NodeId> gathered{};               // Those with a weight that is split over ranks.
  std::set<NodeId> reduced{};                // Those with a gradient that has replicas.

  /// A pass through one part of the pipeline, for micro-batch 0.
  Schedule forward_actions(Index part) const;
  /// With each weight gradient straight after its input gradient.
  Schedule backward_actions(Index part) const;

  /// Whether the action ends by starting a transfer of activations or their gradients.
  bool starts_transfer(const Action& action) const;
};

}  // namespace turnout
