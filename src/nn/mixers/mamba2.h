#pragma once

#include "nn/linear.h"
#include "nn/mixers/mixer.h"
#include "nn/mixers/recurrent_core.h"

namespace turnout {

/// Mamba-2. `in_proj` gives each token's z, x, B, C and dt, in that order:
///   residual += out_proj(norm(recurrence(q = C, k = B, v = x, step logit dt) · silu(z)))
class Mamba2 final : public Mixer {
 public:
  Mamba2(const ModuleScope& scope, const Mamba2Spec& spec);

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
    Tensor projected, scanned;
    RmsNorm::Saved normed;
  };

  RecurrentCore::Inputs core_inputs(const Tensor& projected) const;
  Tensor z_in(const Tensor& projected) const { return projected.slice(1, 0, shape_.value_width()); }

  RecurrenceShape shape_;
  Linear input_;
  RecurrentCore core_;
  RmsNorm norm_;
  Linear output_;
};

}  // namespace turnout
