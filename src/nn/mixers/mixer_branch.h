#pragma once

#include <optional>
#include "nn/mixers/mixer.h"
#include "nn/rms_norm.h"

namespace turnout {

inline constexpr NodeType kMixerNode{.name = "mixer",
                                     .reads_weights_forward = true,
                                     .reads_weights_backward = true,
                                     .defers_weight_gradient = true,
                                     .writes_gradients_with_input = true,
                                     .is_recomputed = true,
                                     .is_compute_bound = true,
                                     .fsdp_buffer = 1};

/// A pre-norm residual branch: residual += mixer(norm(residual)). Gemma 4 norms the output too.
class MixerBranch final : public Module {
 public:
  struct Options {
    std::string name, norm_name;
    NormSpec norm;
    bool has_output_norm;
  };

  MixerBranch(const ModuleScope& block, const MixerSpec& spec, const Options& options);

  std::vector<NodeId> nodes() const override { return {{&kMixerNode, layer_}}; }
  void run(const Action& action, const Pass& pass, SavedState& saved) const override;
  double flops(const Action& action, const FlopInputs& inputs) const override {
    return mixer_->flops(action.phase, inputs.seq_len);
  }
  double context_bytes(const Action& action, Index ranks, DType precision) const override {
    return mixer_->context_bytes(action.phase, ranks, precision);
  }
  std::vector<CachedTensor> cached(const CacheSize& size) const override {
    return mixer_->cached(size);
  }

 private:
  struct State {
    RmsNorm::Saved input, output;
    SavedState mixer;
  };

  void forward(const Pass& pass, State& state) const;
  void backward_input(const Pass& pass, State& state) const;

  Index layer_;
  RmsNorm norm_;
  std::unique_ptr<Mixer> mixer_;
  std::optional<RmsNorm> output_norm_;
};

}  // namespace turnout
