#pragma once

#include "model/layers.h"

namespace turnout {

/// The start of a multi-token prediction layer, as in DeepSeek-V3: the stream becomes
/// eh_proj · [enorm(the embedding of a later token); hnorm(the normed output of the depth before)].
class MergeNode {
 public:
  struct State {
    NormSaved embedded, previous;
    Tensor joined;             // [tokens, 2 · hidden]
    Tensor d_out, d_embedded;  // Left for backward_weights.
  };

  MergeNode(Parameters& parameters, const std::string& block, const ModelConfig& config,
            Index depth, WeightId embedding);

  void forward(const Pass& pass, const Tensor& previous, State& state) const;
  /// Leaves the gradient of `previous` in the stream.
  void backward_input(const Pass& pass, State& state) const;
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  Index depth_, padding_token_;
  float epsilon_;
  WeightId embedding_, embedded_gain_, previous_gain_, projection_;
};

}  // namespace turnout
