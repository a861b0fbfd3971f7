#pragma once

#include "nn/linear.h"
#include "nn/rms_norm.h"

namespace turnout {

/// The start of a multi-token prediction layer, as in DeepSeek-V3: the stream becomes
/// eh_proj · [enorm(the embedding of a later token); hnorm(the normed output of the depth before)].
class MtpProjection {
 public:
  struct State {
    RmsNorm::Saved embedded, previous;
    Linear::State projection;
    Tensor d_embedded;  // Left for backward_weights.
  };

  MtpProjection(Parameters& parameters, const std::string& block, const ModelConfig& config,
                Index depth, WeightId embedding);

  void forward(const Pass& pass, const Tensor& previous, State& state) const;
  /// Leaves the gradient of `previous` in the stream.
  void backward_input(const Pass& pass, State& state) const;
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  Index depth_, padding_token_;
  WeightId embedding_;
  RmsNorm embedded_norm_, previous_norm_;
  Linear projection_;
};

}  // namespace turnout
