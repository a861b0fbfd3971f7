#pragma once

#include <optional>

#include "nn/mixers/convolution.h"
#include "nn/mixers/spec.h"
#include "nn/rms_norm.h"
#include "ops/recurrence.h"

namespace turnout {

/// What Gated DeltaNet and Mamba-2 share: a convolution and SiLU that give q, k and v, and then the
/// recurrence of ops/recurrence.h. Its backward pass recomputes all that from the inputs, so it
/// saves only a state that came from another rank. Its cache is the convolution's last inputs and
/// the state, whatever the length.
class RecurrentCore {
 public:
  struct Options {
    RecurrenceShape shape;
    bool convolution_bias = false;
    float min_step = 0, max_step = INFINITY;
  };
  /// Columns of the mixer's input projection, or of its gradient.
  struct Inputs {
    Tensor channels;         // [tokens, channels()]: DeltaNet's q, k, v, or Mamba-2's x, B, C
    Tensor step_logits;      // [tokens, heads]
    Tensor strength_logits;  // The same, with the delta rule.
  };

  struct State {
    Tensor first_state;
  };

  RecurrentCore(const ModuleScope& scope, const Options& options);

  /// `out` is [tokens, heads · value_dim].
  void forward(const Pass& pass, State& state, const Inputs& inputs, const Tensor& out) const;
  /// Overwrites `gradients`, and writes those of its parameters too.
  void backward(const Pass& pass, const State& state, const Inputs& inputs, const Tensor& d_out,
                const Inputs& gradients) const;

  std::vector<CachedTensor> cached() const;
  double flops(Phase phase) const;

 private:
  struct Prepared {
    Tensor convolved;  // Before SiLU.
    RmsNorm::Saved queries, keys;
    Recurrence recurrence;
  };

  /// All of the result is in the workspace.
  Prepared prepare(const Pass& pass, const Inputs& inputs) const;
  /// Views of [tokens, channels], without the logits.
  RecurrenceInputs split(const Tensor& channels) const;
  Tensor per_head(const Pass& pass) const;

  Index layer_;
  Options options_;
  Convolution convolution_;
  WeightId step_bias_, a_log_;
  std::optional<WeightId> skip_;
  RmsNorm query_norm_, key_norm_;  // The delta rule needs keys of length 1.
};

}  // namespace turnout
