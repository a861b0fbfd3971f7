#include "nn/mixers/mixer_branch.h"

namespace turnout {

MixerBranch::MixerBranch(const ModuleScope& block, const MixerSpec& spec, float epsilon)
    : layer_(block.node.layer),
      norm_(block.at(kMixerNode), "input_layernorm", block.hidden, epsilon),
      mixer_(make_mixer(block.at(kMixerNode), spec)) {}

void MixerBranch::run(const Action& action, const Pass& pass, SavedState& saved) const {
  auto& state = saved.as<State>();
  if (action.runs_forward()) {
    state.input = norm_.forward(pass, pass.residual);
    mixer_->forward(pass, state.mixer, state.input.out);
  } else if (action.phase == Phase::backward_input) {
    Arena& workspace = pass.context.workspace();
    const Arena::Scope scope(workspace);
    const Tensor d_input = pass.rows(workspace, "mixer.d_input", pass.residual.size(1));
    mixer_->backward_input(pass, state.mixer, branch_gradient(pass), d_input);
    norm_.backward(pass, state.input, d_input, pass.residual);
  } else {
    mixer_->backward_weights(pass, state.mixer);
  }
}

}  // namespace turnout
