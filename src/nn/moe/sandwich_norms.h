#pragma once

#include <optional>

#include "nn/rms_norm.h"

namespace turnout {

/// The end of Gemma 4's feed-forward branch. From the routed and the shared experts' outputs:
///   residual = layer_scalar · (residual + norm(norm_2(routed) + norm_1(shared)))
/// A dense layer has only `routed` and the outer norm. The backward pass recomputes the norms.
class SandwichNorms {
 public:
  /// [tokens, hidden] each, or their gradients. `shared` may be absent.
  struct Parts {
    Tensor routed, shared;
  };

  SandwichNorms(const ModuleScope& block, const NormSpec& norm, bool is_moe, bool has_shared);

  void forward(const Pass& pass, const Parts& parts) const;
  /// The results are in the transient arena.
  Parts backward(const Pass& pass, const Parts& parts) const;

 private:
  struct Normed {
    RmsNorm::Saved routed, shared, sum;
  };

  /// The results are in the workspace.
  Normed normalize(const Pass& pass, const Parts& parts) const;
  void scale_residual(const Pass& pass) const;

  RmsNorm sum_norm_;
  std::optional<RmsNorm> routed_norm_, shared_norm_;
  WeightId layer_scalar_;
};

}  // namespace turnout
