#pragma once

#include "hf/config/hf_config.h"
#include "nn/pass.h"
#include "ops/norm.h"

// The pieces that attention, the feed-forward layer and the head have in common.

namespace turnout {

class RmsNorm {
 public:
  struct Saved {
    NormSaved norm;
    Tensor out;
  };

  RmsNorm(Parameters& parameters, NodeId site, std::string name, Index width, float epsilon);
  /// The one at the start of a residual branch.
  RmsNorm(Parameters& parameters, NodeId site, std::string name, const ModelConfig& config)
      : RmsNorm(parameters, site, std::move(name), config.hidden, config.stream_epsilon()) {}

  /// Without `out`, into a new buffer among what the pass saves.
  Saved forward(const Pass& pass, const Tensor& input, const Tensor& out = {}) const;
  /// Adds to `d_input`, and takes the gain's gradient on the way.
  void backward(const Pass& pass, const Saved& saved, const Tensor& d_out,
                const Tensor& d_input) const;

 private:
  WeightId gain_;
  float epsilon_;
};

/// A copy of the stream's gradient in the pass's precision. It stays as it is while the stream
/// moves on, so a weight gradient can be taken from it later.
Tensor branch_gradient(const Pass& pass);

}  // namespace turnout
