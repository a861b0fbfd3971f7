#pragma once

#include "planner/costs.h"
#include "planner/fit.h"

// Closed forms for a layout's step time and memory, under the default sharding. They take
// microseconds, and serve to find the few layouts that are worth a dry run and a simulation.

namespace turnout {

/// The fullest rank's bytes.
struct MemoryEstimate {
  double state = 0;    // What follows from the parameters, which is nearly exact.
  double working = 0;  // Activations and scratch, scaled from a dry run on one rank.

  double total() const { return state + working; }
};

class Estimator {
 public:
  Estimator(const PlannerConfig& config, const ModelSpec& spec, const Resources& resources);

  /// For a step, or outside training for as many sequences.
  double seconds(const LayoutChoice& choice);
  MemoryEstimate memory(const LayoutChoice& choice);

 private:
  // Alike blocks, or the nodes before or after them.
  struct Piece {
    std::vector<std::pair<NodeId, NodeProfile>> nodes{};
    double flops = 0;
    bool is_block = false;
  };
  // Stages with the same pieces. The first of them has the most passes in flight.
  struct Stage {
    Index first = 0, alike = 1;
    std::vector<double> pieces{};  // How many it has of each.
    double blocks = 0, blocks_in_chunk = 0;
  };
  // What a piece takes for one micro-batch.
  struct PassCost {
    double compute = 0, weight_gradients = 0;
    TransferCost all_to_all{};
  };
  // What a piece's parameters take.
  struct WeightCost {
    TransferCost each_pass{}, reduction{}, all_gather{};  // The last follows the update.
    double update = 0;                                    // In seconds.
    double bytes = 0, gradient_bytes = 0;
    /// For gathered values, for early and late gradients, and for the replicas' terms.
    std::array<double, std::size_t{4} * kFsdpBuffers> buffers{};
  };
  // One rank's arenas for the whole model.
  struct Probe {
    double saved = 0, transient = 0;  // For each token.
    double fixed = 0;
  };

  Index tokens_of(const LayoutChoice& choice) const;
  Index microbatches_of(const LayoutChoice& choice) const;
  const TokenLoad& load_of(const LayoutChoice& choice);
  const std::vector<Stage>& stages_of(const LayoutChoice& choice);
  const std::vector<PassCost>& pass_costs(const LayoutChoice& choice);
  PassCost pass_cost(const Piece& piece, const LayoutChoice& choice);
  const std::vector<WeightCost>& weight_costs(const Mesh& mesh);
  void add_weights(NodeId node, const WeightSum& whole, bool are_experts, const Mesh& mesh,
                   WeightCost& cost) const;
  const Probe& probe(const Remat& remat);
  double working_bytes(const Stage& stage, const LayoutChoice& choice);

  const PlannerConfig& config_;
  const ModelSpec& spec_;
  const Resources& resources_;
  Parameters parameters_;
  Model model_;
  CostModel costs_;
  std::vector<Piece> pieces_;  // The first has the embedding, and the last the LM head.
  std::vector<Index> piece_of_layer_;

  std::map<std::pair<Index, Index>, std::vector<Stage>> stages_;
  std::map<std::tuple<Index, Index, Index, double, bool>, std::vector<PassCost>> pass_costs_;
  std::map<std::array<Index, kAxisNames.size()>, std::vector<WeightCost>> weight_costs_;
  std::map<std::pair<Index, Index>, TokenLoad> loads_;
  std::map<std::pair<double, bool>, Probe> probes_;
};

}  // namespace turnout
