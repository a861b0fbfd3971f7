#pragma once

#include <optional>

#include "nn/moe/routed_experts.h"
#include "nn/moe/router_layer.h"

namespace turnout {

/// A block's route, dispatch, experts and combine nodes. A dense layer is the same four with one
/// expert and no router.
class FeedForward {
 public:
  struct State {
    RmsNorm::Saved input;
    RouterLayer::State routing;
    RoutedExperts::State experts;
    ExpertStack::State shared;
    Tensor shared_out, d_out;
  };

  FeedForward(Parameters& parameters, const std::string& block, const ModelConfig& config,
              Index layer);

  void forward(Node node, const Pass& pass, State& state) const;
  void backward_input(Node node, const Pass& pass, State& state) const;
  void backward_weights(Node node, const Pass& pass, const State& state) const;

  const std::optional<RouterLayer>& router() const { return router_; }

 private:
  std::string name_;  // Of the module.
  RmsNorm norm_;
  std::optional<RouterLayer> router_;
  RoutedExperts experts_;
  std::optional<ExpertStack> shared_;
};

}  // namespace turnout
