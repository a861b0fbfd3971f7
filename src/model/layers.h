#pragma once

#include "kernels/norm.h"
#include "model/config.h"
#include "model/pass.h"

// The pieces that attention, the feed-forward layer and the head have in common.

namespace turnout {

/// The RMSNorm at the start of a residual branch.
class BranchNorm {
 public:
  struct Saved {
    NormSaved norm;
    Tensor out;
  };

  BranchNorm(Parameters& parameters, Site site, std::string name, const ModelConfig& config);

  /// Reads the stream.
  Saved forward(const Pass& pass) const;
  /// Adds to the stream's gradient, and takes the gain's gradient on the way.
  void backward(const Pass& pass, const Saved& saved, const Tensor& d_out) const;

 private:
  WeightId gain_;
  float epsilon_;
};

/// Room for what a norm of the stream's shape saves.
NormSaved allocate_norm(const Pass& pass);

/// A copy of the stream's gradient in the pass's precision. It stays as it is while the stream
/// moves on, so a weight gradient can be taken from it later.
Tensor branch_gradient(const Pass& pass);

/// The gradient of the weight in out = input · weightᵀ.
void linear_weight_gradient(const Pass& pass, WeightId weight, const Tensor& d_out,
                            const Tensor& input);

}  // namespace turnout
