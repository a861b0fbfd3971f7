#pragma once

#include "nn/linear.h"
#include "nn/rms_norm.h"

namespace turnout {

inline constexpr NodeType kMtpProjectionNode{.name = "MTP projection",
                                             .position = NodeType::Position::last_stage,
                                             .reads_weights_forward = true,
                                             .reads_weights_backward = true,
                                             .defers_weight_gradient = true,
                                             .writes_gradients_with_input = true};

/// The start of a multi-token prediction (MTP) layer, as in DeepSeek-V3. At depth k:
///   residual [tokens, hidden] = eh_proj · [enorm(embedding of token t + k); hnorm(h)]
/// where h is the normed input of the head at depth k - 1.
class MtpProjection final : public Module {
 public:
  MtpProjection(const ModuleScope& scope, WeightId embedding, Index padding_token, float epsilon);

  std::vector<NodeId> nodes() const override { return {{&kMtpProjectionNode, depth_}}; }
  void run(const Action& action, const Pass& pass, SavedState& saved) const override;
  double flops(const Action& /*action*/, const FlopInputs& /*inputs*/) const override {
    return projection_.flops();
  }

 private:
  struct State {
    RmsNorm::Saved embedded, previous;
    Linear::State projection;
    Tensor d_embedded;  // From backward_input, for backward_weights.
  };

  void forward(const Pass& pass, State& state) const;
  /// Leaves the gradient of h in the residual stream.
  void backward_input(const Pass& pass, State& state) const;
  void backward_weights(const Pass& pass, const State& state) const;

  Index depth_, padding_token_;
  WeightId embedding_;
  RmsNorm embedded_norm_, previous_norm_;
  Linear projection_;
};

}  // namespace turnout
