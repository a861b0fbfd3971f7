#pragma once

#include <optional>

#include "nn/linear.h"
#include "nn/moe/dispatch.h"
#include "nn/moe/router.h"
#include "nn/rms_norm.h"
#include "ops/shared_expert_gate.h"

namespace turnout {

/// A gate's report lies in one i64 [experts + 2], so that one copy takes it to the host: the
/// counts, the dropped routes, and both losses in the last word.
Tensor allocate_report(Arena& arena, Index experts);
RoutingReport unpack_report(const Tensor& packed);

/// A sparse layer's router with its parameters, and any learned share of its shared
/// expert.
class RouterLayer {
 public:
  struct State {
    Tensor packed_report;  // Given.
    Linear::State map, shares;
    Router::Saved router;
    ResidualMix mix;
    Routes routed, shared;
  };

  RouterLayer(Parameters& parameters, const std::string& mlp, const ModelConfig& config,
              Index layer);

  void forward(const Pass& pass, const Tensor& input, State& state) const;
  /// Adds to `d_input`.
  void backward_input(const Pass& pass, State& state, const MixedWeights& d_weights,
                      const Tensor& d_input) const;
  void backward_weights(const Pass& pass, const State& state) const;

  /// Moves the balancing bias, if there is one, after a step that had these counts.
  void update_bias(Context& context, const Parameters& parameters, const Tensor& counts,
                   float rate) const;

 private:
  Index layer_, depth_;
  Router router_;
  Linear map_;
  std::optional<WeightId> bias_;
  /// To the logit of Qwen2-MoE's gate, or with `residual_bias_` to a residual layer's two.
  std::optional<Linear> shares_;
  std::optional<WeightId> residual_bias_;
};

}  // namespace turnout
