#pragma once

#include "nn/mixers/gqa.h"
#include "nn/mixers/mla.h"

namespace turnout {

/// A block's attention node: norm, heads, attention, output projection, residual.
class SelfAttention {
 public:
  struct State {
    RmsNorm::Saved input;
    GroupedHeads::State grouped;
    LatentHeads::State latent;
    Attention attention;
    Linear::State output;
  };

  SelfAttention(Parameters& parameters, const std::string& block, const ModelConfig& config,
                Index layer);

  void forward(const Pass& pass, State& state) const;
  void backward_input(const Pass& pass, State& state) const;
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  void use_cache(const Pass& pass, Attention& attention) const;

  NodeId site_;
  Index window_;
  float score_scale_;
  RmsNorm norm_;
  // It has one of these two.
  std::optional<GroupedHeads> grouped_;
  std::optional<LatentHeads> latent_;
  Linear output_;
};

}  // namespace turnout
