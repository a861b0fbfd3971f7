#pragma once

#include "model/pass.h"
#include "moe/dispatch.h"

namespace turnout {

/// The matrices of a layer's routed experts, or of one expert that every token uses.
class ExpertStack {
 public:
  struct State {
    ExpertBatch batch;
    ExpertDeltas deltas;
    Tensor d_input, d_route_weights;  // f32
  };

  static ExpertStack routed(Parameters& parameters, const std::string& name, Index experts,
                            Index width, Index hidden);
  static ExpertStack single(Parameters& parameters, const std::string& name, Index width,
                            Index hidden);

  State dispatch(const Pass& pass, const Tensor& input, const Routes& routes) const;
  /// The result is transient.
  Tensor forward(const Pass& pass, const State& state) const;
  void backward_input(const Pass& pass, State& state, const Tensor& d_out) const;
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  ExpertStack(WeightId gate_up, WeightId down, const Shape& down_shape)
      : gate_up_(gate_up), down_(down), down_shape_(down_shape) {}

  ExpertWeights as_experts(const Tensor& gate_up, const Tensor& down) const;
  ExpertWeights weights(const Pass& pass) const;

  WeightId gate_up_, down_;
  Shape down_shape_;  // [experts, hidden, width]
};

}  // namespace turnout
