#pragma once

#include <optional>

#include "model/routing_node.h"
#include "model/spread_experts.h"

namespace turnout {

/// A block's route, dispatch, experts and combine nodes. A dense layer is the same four with one
/// expert and no router.
class FeedForward {
 public:
  struct State {
    RmsNorm::Saved input;
    RoutingNode::State routing;
    SpreadExperts::State experts;
    ExpertStack::State shared;
    Tensor shared_out, d_out;
  };

  FeedForward(Parameters& parameters, const std::string& block, const ModelConfig& config,
              Index layer);

  void forward(Node node, const Pass& pass, State& state) const;
  void backward_input(Node node, const Pass& pass, State& state) const;
  void backward_weights(Node node, const Pass& pass, const State& state) const;

  const std::optional<RoutingNode>& router() const { return router_; }

 private:
  std::string name_;  // Of the module.
  RmsNorm norm_;
  std::optional<RoutingNode> router_;
  SpreadExperts experts_;
  std::optional<ExpertStack> shared_;
};

}  // namespace turnout
