#pragma once

#include <optional>
#include <string>

#include "nn/module.h"
#include "ops/norm.h"

namespace turnout {

struct NormSpec {
  float epsilon;
  bool is_zero_centered = false;  // The gain is 1 + weight, as in Qwen3-Next.
  Index groups = 1;               // Equal runs of a row, each with its own mean.
  const char* parameter = "weight";
};

/// out = gain · x / sqrt(mean(x²) + epsilon), over the last axis of [rows, width].
class RmsNorm {
 public:
  struct Saved {
    NormSaved norm;
    Tensor out;
  };

  RmsNorm(const ModuleScope& scope, const std::string& name, Index width, const NormSpec& spec);
  /// With a constant gain, and no parameter.
  RmsNorm(Index width, float epsilon, float gain)
      : width_(width), spec_{epsilon}, constant_(gain) {}

  /// Without `out`, the result goes to a new buffer among the saved activations.
  Saved forward(const Pass& pass, const Tensor& input, const Tensor& out = {}) const;
  /// Adds to `d_input`, and writes the gain's gradient too.
  void backward(const Pass& pass, const Saved& saved, const Tensor& d_out,
                const Tensor& d_input) const;

  /// `backward` into a new buffer in the transient arena.
  Tensor input_gradient(const Pass& pass, const Saved& saved, const Tensor& d_out) const;

  /// Both passes for each head of [tokens, heads, width], with any strides. The result is
  /// contiguous, and `d_input` may be `d_out`.
  Saved forward_heads(const Pass& pass, const Tensor& heads) const;
  void backward_heads(const Pass& pass, const Saved& saved, const Tensor& d_out,
                      const Tensor& d_input, Write write = Write::overwrite) const;

 private:
  /// It may be in the workspace.
  Tensor gain(const Pass& pass) const;
  /// One group's part of a tensor whose last axis is the width.
  Tensor part(const Tensor& tensor, Index group) const;
  NormSaved part(const NormSaved& saved, Index group) const;

  Index width_;
  NormSpec spec_;
  std::optional<WeightId> weight_;
  float constant_;  // The gain is this plus any weight.
};

}  // namespace turnout
