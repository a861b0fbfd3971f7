#pragma once

#include <optional>

#include "nn/linear.h"
#include "nn/moe/dispatch.h"
#include "nn/moe/router.h"
#include "nn/moe/spec.h"
#include "nn/rms_norm.h"
#include "ops/shared_expert_gate.h"

namespace turnout {

/// A router's report lies in one i64 [experts + 2], so that one copy takes it to the host: the
/// counts, the dropped routes, and both losses in the last word.
RoutingReport unpack_report(const Tensor& packed);

/// Moves every balancing bias that is not frozen toward an even load. `counts` is i64
/// [blocks, experts]: a whole step's routes.
void update_balancing_biases(Context& context, const Parameters& parameters, const Tensor& counts,
                             float rate);

/// An MoE layer's router with its parameters, and any learned gate of its shared expert.
class RouterLayer {
 public:
  struct State {
    Tensor packed_report;  // The caller sets it before `forward`, from `allocate_report`.
    Linear::State map, shared_gate;
    Router::Saved router;
    ResidualMix mix;
    Routes routed, shared;
    RmsNorm::Saved input;
    Tensor expert_scales;  // [tokens, top_k]: those of the chosen experts.
  };

  RouterLayer(const ModuleScope& scope, const MoeSpec& spec, const NormSpec& norm, Index mtp_depth);

  Tensor allocate_report(Arena& arena) const;
  void forward(const Pass& pass, const Tensor& input, State& state) const;
  /// Adds to `d_input`, or if the router has its own norm, to the residual stream's gradient.
  void backward_input(const Pass& pass, State& state, const MixedWeights& d_weights,
                      const Tensor& d_input) const;
  void backward_weights(const Pass& pass, const State& state) const;

  Index experts() const { return logits_.output_width(); }
  double flops() const { return logits_.flops(); }

 private:
  /// Gemma 4's. The logits are of norm(residual) / √hidden, and each route's weight is multiplied
  /// by its expert's scale.
  struct Scales {
    RmsNorm norm;
    WeightId per_expert;
  };

  static void scale_routes(const Pass& pass, WeightId scales, State& state);
  static void scale_routes_backward(const Pass& pass, WeightId scales, const State& state,
                                    const Tensor& d_weights);

  Index layer_, depth_;
  Router router_;
  Linear logits_;
  std::optional<WeightId> bias_;
  std::optional<Scales> scales_;
  /// Gives the one logit of Qwen2-MoE's shared-expert gate, or the two of a residual MoE.
  std::optional<Linear> shared_gate_;
  std::optional<WeightId> residual_bias_;
};

}  // namespace turnout
