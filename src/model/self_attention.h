#pragma once

#include "model/layers.h"

namespace turnout {

/// A block's attention node: norm, projections, query and key norm, RoPE, attention, residual.
class SelfAttention {
 public:
  struct State {
    BranchNorm::Saved input;
    Tensor projected;  // [tokens, (heads + 2 · kv_heads) · head_dim], before the rotation
    Attention attention;
    Tensor d_out, d_projected;  // Left for backward_weights.
  };

  SelfAttention(Parameters& parameters, const std::string& block, const ModelConfig& config,
                Index layer);

  void forward(const Pass& pass, State& state) const;
  void backward_input(const Pass& pass, State& state) const;
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  struct Heads {
    Tensor queries, keys, values;
  };

  Heads split(const Tensor& projected) const;
  HeadRotation rotation(const Pass& pass, WeightId gain) const;
  void use_cache(const Pass& pass, Attention& attention) const;

  Index layer_, heads_, kv_heads_, head_dim_;
  float epsilon_;
  BranchNorm norm_;
  WeightId projection_, query_gain_, key_gain_, output_;
};

}  // namespace turnout
