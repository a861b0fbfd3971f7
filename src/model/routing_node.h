#pragma once

#include <optional>

#include "kernels/residual.h"
#include "model/layers.h"
#include "moe/dispatch.h"
#include "moe/router.h"

namespace turnout {

/// A sparse layer's router with its parameters, and in a residual layer the weighing of the routed
/// experts against the shared one.
class RoutingNode {
 public:
  struct State {
    GateReport report;  // Given.
    Tensor input;
    Router::Saved router;
    ResidualMix mix;
    Routes routed, shared;
    Tensor d_logits, d_mix_logits;
  };

  RoutingNode(Parameters& parameters, const std::string& mlp, const ModelConfig& config,
              Index layer);

  void forward(const Pass& pass, const Tensor& input, State& state) const;
  /// Adds to `d_input`.
  void backward_input(const Pass& pass, State& state, const MixedWeights& d_weights,
                      const Tensor& d_input) const;
  void backward_weights(const Pass& pass, const State& state) const;

  /// Moves the balancing bias, if there is one, after a step that had these counts.
  void update_bias(Context& context, const Parameters& parameters, const Tensor& counts,
                   float rate) const;

 private:
  struct Coefficient {
    WeightId weight, bias;
  };

  Index layer_, depth_;
  Router router_;
  WeightId weight_;
  std::optional<WeightId> bias_;
  std::optional<Coefficient> coefficient_;
};

}  // namespace turnout
