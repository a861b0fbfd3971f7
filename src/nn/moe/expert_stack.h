#pragma once

#include <optional>
#include "nn/lora_matrix.h"
#include "nn/moe/dispatch.h"
#include "nn/moe/spec.h"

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

  /// `gate_up_proj` is [experts, 2 · width, hidden], and `down_proj` [experts, hidden, width]. With
  /// no gate, the first is `up_proj`.
  static ExpertStack routed(const ModuleScope& scope, Activation activation, const MoeSpec& moe,
                            Index hidden);
  /// A dense MLP, or a shared expert.
  static ExpertStack single(const ModuleScope& scope, const FeedForwardSpec& spec, Index width);

  bool is_routed() const { return options_.is_routed; }
  bool has_dropout() const { return gate_up_.has_dropout() || down_.has_dropout(); }
  Index sides() const { return options_.activation.sides(); }
  /// For one route, in the forward pass or in either half of the backward pass.
  double flops() const {
    return 2 * static_cast<double>((sides() + 1) * options_.hidden * options_.width);
  }
  /// How many experts this rank computes with, counting its copies of other ranks'.
  Index count(const Pass& pass) const { return options_.is_routed ? down_.shape(pass)[0] : 1; }
  /// Sorts the routes by expert. The tokens stay where they are, and the GEMMs gather them.
  State permute(const Pass& pass, const DispatchedTokens& tokens) const;
  /// out [tokens, hidden] = Σ over a token's routes of weight · down(activation(gate_up(x))). It is
  /// in the transient arena.
  Tensor forward(const Pass& pass, State& state) const;
  void backward_input(const Pass& pass, State& state, const Tensor& d_out,
                      DType d_input_type = DType::f32) const;
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  struct Options {
    Activation activation;
    Index hidden, width;
    bool is_routed;
  };
  struct Biases {
    WeightId gate_up, down;
  };

  ExpertStack(LoraMatrix gate_up, LoraMatrix down, const Options& options)
      : gate_up_(std::move(gate_up)), down_(std::move(down)), options_(options) {}
  /// Its adapters' factors may be in the workspace.
  ExpertWeights weights(const Pass& pass) const;

  LoraMatrix gate_up_, down_;
  Options options_;
  std::optional<Biases> biases_;
};

}  // namespace turnout
