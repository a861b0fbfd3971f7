#pragma once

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

    Index saved_routes() const { return batch.preactivations.size(0); }
  };

  /// `gate_up_proj` is [experts, 2 · width, hidden], and `down_proj` [experts, hidden, width].
  static ExpertStack routed(const ModuleScope& scope, Index experts, Index width);
  /// A dense MLP, or a shared expert.
  static ExpertStack single(const ModuleScope& scope, Index width);

  /// How many experts this rank computes with.
  Index count(const Pass& pass) const { return is_routed_ ? down_.shape(pass)[0] : 1; }
  /// Sorts the routes by expert. The tokens stay where they are, and the GEMMs gather them.
  State permute(const Pass& pass, const DispatchedTokens& tokens) const;
  /// out [tokens, hidden] = Σ over a token's routes of weight · down(silu(gate(x)) · up(x)). It is
  /// in the transient arena.
  Tensor forward(const Pass& pass, State& state) const;
  void backward_input(const Pass& pass, State& state, const Tensor& d_out,
                      DType d_input_type = DType::f32) const;
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  ExpertStack(LoraMatrix gate_up, LoraMatrix down, Index width, bool is_routed)
      : gate_up_(std::move(gate_up)),
        down_(std::move(down)),
        width_(width),
        is_routed_(is_routed) {}

  LoraMatrix gate_up_, down_;
  Index width_;
  bool is_routed_;
};

}  // namespace turnout
