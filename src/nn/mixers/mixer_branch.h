#pragma once

#include "nn/mixers/mixer.h"
#include "nn/rms_norm.h"

namespace turnout {

inline constexpr NodeType kMixerNode{.name = "attention",
                                     .reads_weights_forward = true,
                                     .reads_weights_backward = true,
                                     .defers_weight_gradient = true,
                                     .writes_gradients_with_input = true,
                                     .is_recomputed = true,
                                     .is_compute_bound = true,
                                     .fsdp_buffer = 1};

/// A pre-norm residual branch: residual += mixer(norm(residual)).
class MixerBranch final : public Module {
 public:
  MixerBranch(const ModuleScope& block, const MixerSpec& spec, float epsilon);

  std::vector<NodeId> nodes() const override { return {{&kMixerNode, layer_}}; }
  void run(const Action& action, const Pass& pass, SavedState& saved) const override;
  double flops(const Action& action, const FlopInputs& inputs) const override {
    return mixer_->flops(action.phase, inputs.seq_len);
  }
  std::vector<Shape> cache_shapes(Index positions) const override {
    return mixer_->cache_shapes(positions);
  }

 private:
  struct State {
    RmsNorm::Saved input;
    SavedState mixer;
  };

  Index layer_;
  RmsNorm norm_;
  std::unique_ptr<Mixer> mixer_;
};

}  // namespace turnout
