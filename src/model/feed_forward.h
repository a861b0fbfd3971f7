#pragma once

#include <optional>

#include "kernels/experts.h"
#include "model/layers.h"
#include "moe/router.h"
#include "plan/schedule.h"

namespace turnout {

/// A block's route, dispatch, experts and combine nodes. A dense layer is the same four with one
/// expert and no router.
class FeedForward {
 public:
  struct State {
    BranchNorm::Saved input;
    Routing routing;
    Tensor router_losses;  // Given. A dense layer leaves it alone.
    ExpertBatch batch;
    Tensor out;
    ExpertDeltas deltas;
    Tensor d_input, d_route_weights, d_logits;
  };

  FeedForward(Parameters& parameters, const std::string& block, const ModelConfig& config,
              bool is_sparse);

  void forward(Node node, const Pass& pass, State& state) const;
  void backward_input(Node node, const Pass& pass, State& state) const;
  void backward_weights(Node node, const Pass& pass, const State& state) const;

 private:
  ExpertWeights as_experts(const Tensor& gate_up, const Tensor& down) const;
  ExpertWeights expert_weights(const Pass& pass) const;

  Index experts_, width_, hidden_;
  BranchNorm norm_;
  std::optional<Router> router_;
  WeightId router_weight_{}, gate_up_{}, down_{};
};

}  // namespace turnout
