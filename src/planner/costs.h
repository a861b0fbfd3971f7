#pragma once

#include "model/model.h"
#include "planner/hardware.h"

// The seconds that an action and a transfer take. The closed-form estimate and the simulated
// forecast both add these up.

namespace turnout {

/// Some of a node's parameters, whole.
struct WeightSum {
  double bytes = 0;    // Of their values.
  double trained = 0;  // In elements.

  bool operator==(const WeightSum&) const = default;
};

/// What a node's costs follow from, under any layout.
struct NodeProfile {
  WeightSum dense{}, experts{};
  double multiplied = 0;  // The elements of the dense matrices that a token is multiplied by.
  double widths = 0;      // The elements that a token takes into and out of all its matrices.
  bool is_lookup = false;

  static NodeProfile of(NodeId node, const Parameters& parameters, const ModelSpec& spec,
                        DType precision);
  bool operator==(const NodeProfile&) const = default;
};

/// The busiest rank's part of one micro-batch.
struct RankShare {
  Index tokens = 0, positions = 0;
  Index context = 1;
  Index experts = 0;       // Those that it computes with.
  Index expert_ranks = 1;  // Those whose tokens they serve.
  Remat remat{};
  bool experts_on_host = false;
};

/// In seconds. The two links work side by side.
struct TransferCost {
  double near = 0, far = 0;  // On the link within the node, and on that between nodes.
  double processor = 0;      // On the rank's own cores.

  double link() const { return std::max(near, far); }
  TransferCost operator*(double times) const {
    return {near * times, far * times, processor * times};
  }
  TransferCost& operator+=(const TransferCost& more) {
    return *this = {near + more.near, far + more.far, processor + more.processor};
  }
};

/// The other ranks of a group, by where they are.
struct Peers {
  Index near = 0, far = 0;  // On the same node, and on others.

  Index count() const { return near + far; }
};

/// The fewest query heads of any attention layer, which bounds context parallelism. Returns nothing
/// for a model with no attention.
std::optional<Index> fewest_heads(const ModelSpec& spec);

/// What shows of the all-gather after the update. The next forward pass, a third of a micro-batch's
/// compute, hides the rest, but the first nodes always wait for their weights.
inline double exposed_all_gather(double seconds, double pass_seconds) {
  return std::max(seconds - pass_seconds / 3, seconds / 5);
}

class CostModel {
 public:
  CostModel(const Model& model, const ModelSpec& spec, DType precision, Speeds speeds);

  /// A roofline: arithmetic, and the weights, gradients and activations that cross memory. So an
  /// expert with few rows is bound by reading its weights.
  double compute_seconds(const Action& action, const NodeProfile& node,
                         const RankShare& share) const;
  /// For the gradient norm and AdamW, on so many elements.
  double update_seconds(double elements, bool on_host) const;

  /// A rank's peers along these axes, and in a run of so many neighbours.
  Peers peers_along(const Mesh& mesh, std::span<const Axis> axes) const;
  Peers neighbours(Index ranks) const;
  /// A rank's counterpart on the next stage, where the way is longest.
  Peers next_stage(const Mesh& mesh) const;
  /// For sending so many bytes in all, in equal parts, and receiving as many.
  TransferCost transfer(double bytes, const Peers& peers) const;
  /// The same for gradients, which are then added up.
  TransferCost reduction(double bytes, const Peers& peers) const;

 private:
  const Model& model_;
  const ModelSpec& spec_;
  double element_bytes_;
  Speeds speeds_;
  std::optional<Index> heads_;
};

}  // namespace turnout
