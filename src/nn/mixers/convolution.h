#pragma once

#include <optional>

#include "nn/module.h"
#include "ops/convolution.h"

namespace turnout {

/// A causal depthwise convolution of [tokens, channels], with its parameters. While generating it
/// keeps its latest taps - 1 inputs as the layer's first cached tensor.
class Convolution {
 public:
  /// `scope` is the Conv1d module's own.
  Convolution(const ModuleScope& scope, Index channels, Index taps, bool has_bias);

  void forward(const Pass& pass, const Tensor& input, const Tensor& out) const;
  /// Overwrites `d_input`, and writes the parameters' gradients too.
  void backward(const Pass& pass, const Tensor& input, const Tensor& d_out,
                const Tensor& d_input) const;
  CachedTensor cached() const { return {{taps_ - 1, channels_}}; }

 private:
  CausalConvolution over(const Pass& pass, const Tensor& input) const;

  Index layer_, channels_, taps_;
  WeightId weight_;
  std::optional<WeightId> bias_;
};

}  // namespace turnout
