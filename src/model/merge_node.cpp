#include "model/merge_node.h"

#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/vocabulary.h"

namespace turnout {

MergeNode::MergeNode(Parameters& parameters, const std::string& block, const ModelConfig& config,
                     Index depth, WeightId embedding)
    : depth_(depth),
      padding_token_(config.padding_token),
      epsilon_(static_cast<float>(config.norm_epsilon)),
      embedding_(embedding),
      embedded_gain_(parameters.declare({Node::merge, depth}, block + "enorm.weight",
                                        {config.hidden}, ParameterKind::gain)),
      previous_gain_(parameters.declare({Node::merge, depth}, block + "hnorm.weight",
                                        {config.hidden}, ParameterKind::gain)),
      projection_(parameters.declare({Node::merge, depth}, block + "eh_proj.weight",
                                     {config.hidden, 2 * config.hidden})) {}

void MergeNode::forward(const Pass& pass, const Tensor& previous, State& state) const {
  const Index hidden = pass.stream.size(1);
  state.joined = pass.rows(pass.saved, "merge.joined", 2 * hidden);
  const auto normalize = [&](const Tensor& input, WeightId gain, Index half) {
    const NormSaved saved = allocate_norm(pass);
    rms_norm_forward(pass.context, input, pass.parameters.value(gain), epsilon_, saved,
                     state.joined.slice(1, half * hidden, hidden));
    return saved;
  };
  embed_forward(pass.context, pass.parameters.value(embedding_),
                pass.batch.ahead[depth_ - 1].tokens, pass.stream);
  state.embedded = normalize(pass.stream, embedded_gain_, 0);
  state.previous = normalize(previous, previous_gain_, 1);
  matmul(pass.context, state.joined, pass.parameters.value(projection_).transposed(), pass.stream);
}

void MergeNode::backward_input(const Pass& pass, State& state) const {
  const Index hidden = pass.stream.size(1);
  state.d_out = branch_gradient(pass);
  state.d_embedded = pass.transient.allocate("merge.d_embedded", DType::f32, pass.stream.shape());
  const Arena::Scope scope(pass.context.workspace());
  const Tensor d_joined = pass.rows(pass.context.workspace(), "merge.d_joined", 2 * hidden);
  matmul(pass.context, state.d_out, pass.parameters.value(projection_), d_joined);
  const auto unnormalize = [&](const NormSaved& saved, WeightId gain, Index half,
                               const Tensor& out) {
    const auto [d_gain, write] = pass.parameters.gradient(gain);
    fill(pass.context, out, 0);
    rms_norm_backward(pass.context, saved, pass.parameters.value(gain),
                      d_joined.slice(1, half * hidden, hidden), out, d_gain, write);
  };
  unnormalize(state.embedded, embedded_gain_, 0, state.d_embedded);
  unnormalize(state.previous, previous_gain_, 1, pass.stream);
}

void MergeNode::backward_weights(const Pass& pass, const State& state) const {
  linear_weight_gradient(pass, projection_, state.d_out, state.joined);
  const auto [d_table, write] = pass.parameters.gradient(embedding_);
  if (!d_table) return;
  embed_backward(pass.context, state.d_embedded, pass.batch.ahead[depth_ - 1].tokens,
                 padding_token_, d_table, write);
}

}  // namespace turnout
