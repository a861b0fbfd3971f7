#pragma once

#include "model/pass.h"
#include "moe/dispatch.h"

namespace turnout {

/// The matrices of a rank's routed experts, or of one expert that every token uses.
class ExpertStack {
 public:
  struct State {
    ExpertBatch batch;
    ExpertDeltas deltas;
    Tensor d_input, d_route_weights;
  };

  static ExpertStack routed(Parameters& parameters, Index layer, const std::string& name,
                            Index experts, Index width, Index hidden);
  static ExpertStack single(Parameters& parameters, Index layer, const std::string& name,
                            Index width, Index hidden);

  /// How many this rank computes with.
  Index count(const Pass& pass) const;

  State sort(const Pass& pass, const Arrivals& arrivals) const;
  /// The result is transient.
  Tensor forward(const Pass& pass, const State& state) const;
  void backward_input(const Pass& pass, State& state, const Tensor& d_out,
                      DType d_input_type = DType::f32) const;
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  ExpertStack(WeightId gate_up, WeightId down, Index width)
      : gate_up_(gate_up), down_(down), width_(width) {}

  ExpertWeights weights(const Pass& pass) const;

  WeightId gate_up_, down_;
  Index width_;
};

}  // namespace turnout
