#include "nn/mtp_projection.h"

#include "ops/elementwise.h"

#include "ops/vocabulary.h"

namespace turnout {

MtpProjection::MtpProjection(const ModuleScope& scope, WeightId embedding, Index padding_token,
                             float epsilon)
    : depth_(scope.node.layer),
      padding_token_(padding_token),
      embedding_(embedding),
      embedded_norm_(scope, "enorm", scope.hidden, {epsilon}),
      previous_norm_(scope, "hnorm", scope.hidden, {epsilon}),
      projection_(scope, {{{"eh_proj", scope.hidden}}, 2 * scope.hidden}) {}

void MtpProjection::run(const Action& action, const Pass& pass, SavedState& saved) const {
  auto& state = saved.as<State>();
  if (action.phase == Phase::forward) return forward(pass, state);
  if (action.phase == Phase::backward_input) return backward_input(pass, state);
  backward_weights(pass, state);
}

void MtpProjection::forward(const Pass& pass, State& state) const {
  const Tensor& previous = pass.outputs.heads.at(depth_ - 1).hidden;
  const Index hidden = pass.residual.size(1);
  const Tensor joined = pass.rows(pass.saved, "mtp.joined", 2 * hidden);
  embed_forward(pass.context, pass.parameters.value(embedding_), pass.batch.mtp[depth_ - 1].tokens,
                pass.residual);
  state.embedded = embedded_norm_.forward(pass, pass.residual, joined.slice(1, 0, hidden));
  state.previous = previous_norm_.forward(pass, previous, joined.slice(1, hidden, hidden));
  projection_.forward(pass, state.projection, joined, pass.residual);
}

void MtpProjection::backward_input(const Pass& pass, State& state) const {
  const Index hidden = pass.residual.size(1);
  state.d_embedded = pass.transient.allocate("mtp.d_embedded", DType::f32, pass.residual.shape());
  const Arena::Scope scope(pass.context.workspace());
  const Tensor d_joined = pass.rows(pass.context.workspace(), "mtp.d_joined", 2 * hidden);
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
