#pragma once

#include "nn/module.h"
#include "ops/norm.h"

namespace turnout {

/// out = gain · x / sqrt(mean(x²) + epsilon), over the last axis of [tokens, width].
class RmsNorm {
 public:
  struct Saved {
    NormSaved norm;
    Tensor out;
  };

  RmsNorm(const ModuleScope& scope, const std::string& name, Index width, float epsilon);

  /// Without `out`, the result goes to a new buffer among the saved activations.
  Saved forward(const Pass& pass, const Tensor& input, const Tensor& out = {}) const;
  /// Adds to `d_input`, and writes the gain's gradient too.
  void backward(const Pass& pass, const Saved& saved, const Tensor& d_out,
                const Tensor& d_input) const;

 private:
  WeightId gain_;
  float epsilon_;
};

}  // namespace turnout
