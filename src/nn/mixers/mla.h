#pragma once

#include "nn/linear.h"
#include "nn/rms_norm.h"
#include "ops/rotary.h"

namespace turnout {

/// DeepSeek's queries, keys and values, each expanded from a narrow normed latent. Only the end of
/// a head is rotated, and all the keys share theirs. The functions are as GroupedHeads'.
class LatentHeads {
 public:
  struct State {
    Linear::State query_down, query_up, key_down, key_up;
    RmsNorm::Saved query_latent, key_latent;
  };

  LatentHeads(Parameters& parameters, NodeId site, const std::string& name,
              const ModelConfig& config);

  AttentionHeads forward(const Pass& pass, State& state, const Tensor& input) const;
  void backward_input(const Pass& pass, State& state,
                      FunctionRef<void(const AttentionHeads&)> attend_back,
                      const Tensor& d_input) const;
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  struct Narrowing {
    Linear down;
    RmsNorm norm;
  };

  static Narrowing narrowing(Parameters& parameters, NodeId site, const std::string& module,
                             const std::string& norm, Index rank, Index extra,
                             const ModelConfig& config);
  Tensor by_head(const Tensor& rows) const {
    return rows.reshaped({rows.size(0), heads_, rows.size(1) / heads_});
  }
  /// Of the keys' narrow projection: [tokens, 1, turning].
  Tensor shared_end(const Tensor& narrow) const;
  void turn(const Pass& pass, Turn direction, const Tensor& queries, const Tensor& narrow) const;

  Index heads_, turning_, still_, value_dim_;
  AttentionConfig::Latent latent_;
  std::optional<Narrowing> query_;
  Linear query_up_;
  Narrowing key_;
  Linear key_up_;  // For each head, the still part of its key, then its value.
};

}  // namespace turnout
