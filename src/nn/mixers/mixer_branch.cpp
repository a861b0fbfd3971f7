#include "nn/mixers/mixer_branch.h"

#include "ops/elementwise.h"

namespace turnout {

MixerBranch::MixerBranch(const ModuleScope& block, const MixerSpec& spec, const Options& options)
    : layer_(block.node.layer),
      norm_(block.at(kMixerNode), options.norm_name, block.hidden, options.norm),
      mixer_(make_mixer(block.at(kMixerNode).within(options.name), spec)) {
  if (options.has_output_norm)
    output_norm_.emplace(block.at(kMixerNode), "post_attention_layernorm", block.hidden,
                         options.norm);
}

void MixerBranch::run(const Action& action, const Pass& pass, SavedState& saved) const {
  auto& state = saved.as<State>();
  if (action.runs_forward()) return forward(pass, state);
  if (action.phase == Phase::backward_input) return backward_input(pass, state);
  mixer_->backward_weights(pass, state.mixer);
}

void MixerBranch::forward(const Pass& pass, State& state) const {
  state.input = norm_.forward(pass, pass.residual);
  if (!output_norm_) return mixer_->forward(pass, state.mixer, state.input.out);
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  Pass apart = pass;
  apart.residual = workspace.allocate("mixer.out", DType::f32, pass.residual.shape());
  fill(pass.context, apart.residual, 0);
  mixer_->forward(apart, state.mixer, state.input.out);
  state.output = output_norm_->forward(pass, apart.residual, apart.residual);
  copy(pass.context, apart.residual, pass.residual, Write::accumulate);
}

void MixerBranch::backward_input(const Pass& pass, State& state) const {
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  const Tensor d_input = pass.rows(workspace, "mixer.d_input", pass.residual.size(1));
  const Tensor d_out = output_norm_
                           ? output_norm_->input_gradient(pass, state.output, pass.residual)
                           : branch_gradient(pass);
  mixer_->backward_input(pass, state.mixer, d_out, d_input);
  norm_.backward(pass, state.input, d_input, pass.residual);
}

}  // namespace turnout
