#include "nn/mtp_projection.h"

#include "ops/elementwise.h"

#include "ops/vocabulary.h"

namespace turnout {

MtpProjection::MtpProjection(Parameters& parameters, const std::string& block,
                             const ModelConfig& config, Index depth, WeightId embedding)
    : depth_(depth),
      padding_token_(config.padding_token),
      embedding_(embedding),
      embedded_norm_(parameters, {Node::merge, depth}, block + "enorm.weight", config.hidden,
                     static_cast<float>(config.norm_epsilon)),
      previous_norm_(parameters, {Node::merge, depth}, block + "hnorm.weight", config.hidden,
                     static_cast<float>(config.norm_epsilon)),
      projection_(parameters, {Node::merge, depth},
                  {{{block + "eh_proj", config.hidden}}, 2 * config.hidden}, config.finetune) {}

void MtpProjection::forward(const Pass& pass, const Tensor& previous, State& state) const {
  const Index hidden = pass.residual.size(1);
  const Tensor joined = pass.rows(pass.saved, "merge.joined", 2 * hidden);
  embed_forward(pass.context, pass.parameters.value(embedding_), pass.batch.mtp[depth_ - 1].tokens,
                pass.residual);
  state.embedded = embedded_norm_.forward(pass, pass.residual, joined.slice(1, 0, hidden));
  state.previous = previous_norm_.forward(pass, previous, joined.slice(1, hidden, hidden));
  projection_.forward(pass, state.projection, joined, pass.residual);
}

void MtpProjection::backward_input(const Pass& pass, State& state) const {
  const Index hidden = pass.residual.size(1);
  state.d_embedded = pass.transient.allocate("merge.d_embedded", DType::f32, pass.residual.shape());
  const Arena::Scope scope(pass.context.workspace());
  const Tensor d_joined = pass.rows(pass.context.workspace(), "merge.d_joined", 2 * hidden);
  projection_.backward_input(pass, state.projection, branch_gradient(pass), d_joined);
  fill(pass.context, state.d_embedded, 0);
  fill(pass.context, pass.residual, 0);
  embedded_norm_.backward(pass, state.embedded, d_joined.slice(1, 0, hidden), state.d_embedded);
  previous_norm_.backward(pass, state.previous, d_joined.slice(1, hidden, hidden), pass.residual);
}

void MtpProjection::backward_weights(const Pass& pass, const State& state) const {
  projection_.backward_weights(pass, state.projection);
  const auto [d_table, write] = pass.parameters.gradient(embedding_);
  if (!d_table) return;
  embed_backward(pass.context, state.d_embedded, pass.batch.mtp[depth_ - 1].tokens, padding_token_,
                 d_table, write);
}

}  // namespace turnout
