#pragma once

#include <optional>
#include "nn/moe/routed_experts.h"
#include "nn/moe/router_layer.h"
#include "nn/rms_norm.h"

namespace turnout {

/// A pre-norm residual branch of SwiGLU MLPs. With x = norm(residual):
///   residual += Σ over the top-k experts e of weight_e · expert_e(x), plus any shared expert(x)
/// A dense MLP is the same four nodes with one expert and no router.
class FeedForward final : public Module {
 public:
  /// `name` is the submodule's within the block.
  FeedForward(const ModuleScope& block, const std::string& name, Index dense_width, float epsilon);
  /// `mtp_depth` is 0 in the model's own layers.
  FeedForward(const ModuleScope& block, const std::string& name, const MoeSpec& spec,
              Index mtp_depth, float epsilon);

  std::vector<NodeId> nodes() const override;
  void run(const Action& action, const Pass& pass, SavedState& saved) const override;
  double flops(const Action& action, const FlopInputs& inputs) const override;
  Index sent_bytes(const Action& action, const TokenLoad& load, Index ranks,
                   DType precision) const override;

 private:
  struct State {
    RmsNorm::Saved input;
    RouterLayer::State routing;
    RoutedExperts::State experts;
    ExpertStack::State shared;
    Tensor shared_out, d_out;
  };

  void forward(NodeId node, const Pass& pass, State& state) const;
  void backward_input(NodeId node, const Pass& pass, State& state) const;
  void backward_weights(NodeId node, const Pass& pass, const State& state) const;

  Index layer_, hidden_, top_k_;
  Index active_width_;  // The total width of the experts that one token meets.
  RmsNorm norm_;
  std::optional<RouterLayer> router_;
  RoutedExperts experts_;
  std::optional<ExpertStack> shared_;
};

}  // namespace turnout
