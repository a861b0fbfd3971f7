#pragma once

#include "nn/linear.h"
#include "nn/mixers/convolution.h"
#include "nn/mixers/mixer.h"

namespace turnout {

/// LFM2's gated short convolution. `in_proj` gives each token's B, C and x, each as wide as hidden:
///   residual += out_proj(C · convolution(B · x))
class ShortConv final : public Mixer {
 public:
  ShortConv(const ModuleScope& scope, const ShortConvSpec& spec);

  void forward(const Pass& pass, SavedState& saved, const Tensor& input) const override;
  void backward_input(const Pass& pass, SavedState& saved, const Tensor& d_out,
                      const Tensor& d_input) const override;
  void backward_weights(const Pass& pass, SavedState& saved) const override;
  std::vector<CachedTensor> cached(const CacheSize& /*size*/) const override {
    return {convolution_.cached()};
  }
  double flops(Phase /*phase*/, Index /*seq_len*/) const override {
    return input_.flops() + output_.flops();
  }

 private:
  enum Part : std::uint8_t { kB, kC, kX };
  struct State {
    Linear::State input, output;
    Tensor projected;
  };
  struct Convolved {
    Tensor input, out;
  };

  Tensor part_of(const Tensor& projected, Part part) const {
    return projected.slice(1, part * hidden_, hidden_);
  }
  /// The results are in the workspace. The backward pass calls it again in place of saving them.
  Convolved convolve(const Pass& pass, const Tensor& projected) const;

  Index hidden_;
  Convolution convolution_;
  Linear input_, output_;
};

}  // namespace turnout
