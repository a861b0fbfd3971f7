#pragma once

#include "nn/linear.h"
#include "nn/rms_norm.h"
#include "ops/rotary.h"

namespace turnout {

/// Queries, keys and values from one projection, with the family's norm and the rotation.
class GroupedHeads {
 public:
  struct State {
    Linear::State projection;
    Tensor projected;                      // [tokens, (heads + 2 · kv_heads) · head_dim]
    std::array<RmsNorm::Saved, 2> normed;  // Queries, then keys.
  };

  GroupedHeads(Parameters& parameters, NodeId site, const std::string& name,
               const ModelConfig& config);

  AttentionHeads forward(const Pass& pass, State& state, const Tensor& input) const;
  /// `attend_back` fills the gradients of the heads.
  void backward_input(const Pass& pass, State& state,
                      FunctionRef<void(const AttentionHeads&)> attend_back,
                      const Tensor& d_input) const;
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  AttentionHeads split(const Tensor& projected) const;
  /// The same elements of queries or keys, with each token's heads as one row.
  Tensor joined(const Tensor& projected, int side) const;
  HeadRotation rotation(const Pass& pass, int side) const;

  Index heads_, kv_heads_, head_dim_;
  float epsilon_;
  Linear projection_;
  // For queries and then keys, if the family has that norm.
  std::vector<WeightId> head_gains_;
  std::vector<RmsNorm> whole_norms_;
};

}  // namespace turnout
