#pragma once

#include "nn/linear.h"
#include "nn/mixers/mixer.h"
#include "nn/mixers/recurrent_core.h"

namespace turnout {

/// Gated DeltaNet. One fused GEMM gives each token's q, k, v, z, b and a, in that order:
///   residual += out_proj(norm(recurrence(q, k, v, step logit a, strength logit b)) · silu(z))
/// The norm is over each head.
class DeltaNet final : public Mixer {
 public:
  DeltaNet(const ModuleScope& scope, const DeltaNetSpec& spec);

  void forward(const Pass& pass, SavedState& saved, const Tensor& input) const override;
  void backward_input(const Pass& pass, SavedState& saved, const Tensor& d_out,
                      const Tensor& d_input) const override;
  void backward_weights(const Pass& pass, SavedState& saved) const override;
  std::vector<CachedTensor> cached(const CacheSize& /*size*/) const override {
    return core_.cached();
  }
  double flops(Phase phase, Index /*seq_len*/) const override {
    return input_.flops() + core_.flops(phase) + output_.flops();
  }

 private:
  struct State {
    Linear::State input, output;
    RecurrentCore::State core;
    Tensor projected;
    RmsNorm::Saved normed;
  };

  RecurrentCore::Inputs core_inputs(const Tensor& projected) const;
  Tensor z_in(const Tensor& projected) const;
  /// Visits each of the six parts as two views: in Qwen3-Next's order, and in the plain one.
  void for_each_part(const Tensor& packed, const Tensor& plain,
                     FunctionRef<void(const Tensor&, const Tensor&)> visit) const;

  RecurrenceShape shape_;
  bool packs_by_key_head_;
  Linear input_;
  RecurrentCore core_;
  RmsNorm norm_;
  Linear output_;
};

}  // namespace turnout
