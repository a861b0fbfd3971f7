#pragma once

#include <span>

#include "schedule/action.h"

namespace turnout {

/// How a model is cut into parts, and how they are scheduled. Part c · stages + s is chunk c of
/// stage s. The first part has the embedding, and the last has all that follows the layers.
struct Pipeline {
  Index stages = 1, chunks = 1;
  std::vector<Index> cuts{};  // The first layer of each part but the first.
  bool zero_bubble = false;
  bool overlap = false;      // Each forward pass interleaves with another's backward pass.
  bool delay_wgrad = false;  // Transfers start before weight gradients, to hide behind them.

  Index parts() const { return stages * chunks; }
  Index part_at(Index stage, Index chunk) const { return chunk * stages + stage; }
  Index part_of_layer(Index layer) const;
  Index part_of(NodeId node) const;
  Index stage_of(NodeId node) const { return part_of(node) % stages; }
};

/// The cuts that make the costliest part cheapest and the parts most even; with several chunks,
/// layers then move while that relieves the busiest stage. Each part but the last gets a layer.
std::vector<Index> balanced_cuts(std::span<const double> layer_costs, double first_part_cost,
                                 double last_part_cost, Index stages, Index chunks = 1);

}  // namespace turnout
