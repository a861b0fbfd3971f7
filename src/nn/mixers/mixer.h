#pragma once

#include <memory>
#include "nn/mixers/spec.h"
#include "nn/module.h"

namespace turnout {

/// A token mixer, such as attention or a recurrence. Its constructor declares its parameters.
/// Inputs and their gradients are [tokens, hidden] in the pass's precision, and no token may see
/// another document.
class Mixer {
 public:
  virtual ~Mixer() = default;

  /// Adds the mixer's output to the residual stream. If the pass has a KV cache, each document
  /// follows the tokens in its slot.
  virtual void forward(const Pass& pass, SavedState& saved, const Tensor& input) const = 0;
  /// Overwrites `d_input`, and writes the gradients that are not deferred. `d_out` lasts until
  /// `backward_weights`.
  virtual void backward_input(const Pass& pass, SavedState& saved, const Tensor& d_out,
                              const Tensor& d_input) const = 0;
  virtual void backward_weights(const Pass& pass, SavedState& saved) const = 0;
  /// What it keeps for each sequence while generating.
  virtual std::vector<CachedTensor> cached(const CacheSize& size) const = 0;
  /// The FLOPs of one phase for one token, on average over a sequence.
  virtual double flops(Phase phase, Index seq_len) const = 0;
  /// As Module::context_bytes. A recurrence's state and a halo do not grow with the tokens.
  virtual double context_bytes(Phase /*phase*/, Index /*ranks*/, DType /*precision*/) const {
    return 0;
  }
};

std::unique_ptr<Mixer> make_mixer(const ModuleScope& scope, const MixerSpec& spec);

}  // namespace turnout
