#pragma once

#include <optional>
#include "nn/moe/routed_experts.h"
#include "nn/moe/router_layer.h"
#include "nn/moe/sandwich_norms.h"
#include "nn/rms_norm.h"

namespace turnout {

/// A pre-norm residual branch of MLPs. With x = norm(residual):
///   residual += Σ over the top-k experts e of weight_e · expert_e(x), plus any shared expert(x)
/// A dense MLP is the same nodes with one expert and no router.
class FeedForward final : public Module {
 public:
  FeedForward(const ModuleScope& block, const FeedForwardSpec& spec, const NormSpec& norm,
              Index dense_width);
  /// `mtp_depth` is 0 in the model's own layers.
  FeedForward(const ModuleScope& block, const FeedForwardSpec& spec, const NormSpec& norm,
              const MoeSpec& moe, Index mtp_depth);

  /// For the branch that only the last LM head follows. Its routed experts then skip the tokens
  /// which that head does not read. Their outputs' gradient is 0, and the router still sees them,
  /// so every loss and gradient stays what it was.
  void skip_unread_tokens() { is_last_ = true; }

  std::vector<NodeId> nodes() const override;
  void run(const Action& action, const Pass& pass, SavedState& saved) const override;
  double flops(const Action& action, const FlopInputs& inputs) const override;
  Index sent_bytes(const Action& action, const TokenLoad& load, Index ranks,
                   DType precision) const override;
  double context_bytes(const Action& action, Index ranks, DType precision) const override;

 private:
  struct LatentProjections {
    Linear down, up;
  };
  struct State {
    RmsNorm::Saved input, shared_input;
    Tensor routed_input;
    RouterLayer::State routing;
    Linear::State latent_down, latent_up;
    RoutedExperts::State experts;
    ExpertStack::State shared;
    Tensor shared_out;
    SandwichNorms::Parts out, d_out;  // `out` is kept only for the output node.
  };

  bool has_output_node() const { return latent_ || sandwich_; }
  bool skips_unread(const Pass& pass) const;
  void forward(NodeId node, const Pass& pass, State& state) const;
  void route(const Pass& pass, State& state) const;
  void publish(const Pass& pass, const State& state) const;
  void combine(const Pass& pass, State& state) const;
  void backward_input(NodeId node, const Pass& pass, State& state) const;
  void route_backward(const Pass& pass, State& state) const;
  void backward_weights(NodeId node, const Pass& pass, const State& state) const;

  Index layer_;
  Index expert_hidden_;  // The width of the routed experts' inputs and outputs.
  Index top_k_;
  bool is_last_ = false, drops_routes_ = false;
  RmsNorm norm_;
  std::optional<RouterLayer> router_;
  RoutedExperts experts_;
  std::optional<ExpertStack> shared_;
  std::optional<LatentProjections> latent_;
  std::optional<RmsNorm> shared_norm_;  // If absent, the shared expert reads `norm_`'s output.
  std::optional<SandwichNorms> sandwich_;
};

}  // namespace turnout
