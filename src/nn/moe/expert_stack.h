#pragma once

#include "hf/config/hf_config.h"
#include "nn/lora_matrix.h"
#include "nn/moe/dispatch.h"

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
                            const ModelConfig& config);
  static ExpertStack single(Parameters& parameters, Index layer, const std::string& name,
                            Index width, const ModelConfig& config);

  /// How many this rank computes with.
  Index count(const Pass& pass) const;

  State sort(const Pass& pass, const DispatchedTokens& arrivals) const;
  /// The result is transient.
  Tensor forward(const Pass& pass, State& state) const;
  void backward_input(const Pass& pass, State& state, const Tensor& d_out,
                      DType d_input_type = DType::f32) const;
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  ExpertStack(Matrix gate_up, Matrix down, Index width)
      : gate_up_(std::move(gate_up)), down_(std::move(down)), width_(width) {}

  Matrix gate_up_, down_;
  Index width_;
};

}  // namespace turnout
