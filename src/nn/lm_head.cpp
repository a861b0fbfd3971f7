#include "nn/lm_head.h"
#include "nn/sequence_split.h"
#include "ops/elementwise.h"
#include "ops/gemm.h"
#include "ops/permute.h"

namespace turnout {
namespace {

bool scores_forward(const Pass& pass) {
  return pass.purpose == Purpose::score || pass.loss_weights.weigh_tokens != nullptr;
}

// The host waits for the forward pass here. The room is taken under every objective, so that one
// plan holds for all.
Tensor token_weights(const Pass& pass, const Tensor& losses) {
  const Tensor weights = pass.transient.allocate("token weights", DType::f32, {pass.batch.size()});
  if (!pass.loss_weights.weigh_tokens) return {};
  std::vector<float> values(losses.size(0));
  pass.context.backend().download(losses, {values.data(), DType::f32, losses.shape()});
  values = pass.loss_weights.weigh_tokens(pass.outputs.microbatch, values);
  const Range own =
      pass.batch.split != nullptr ? pass.batch.split->own() : Range{0, losses.size(0)};
  values.resize(own.end());  // A split's padding has no weight.
  pass.context.backend().upload({&values[own.first], DType::f32, weights.shape()}, weights);
  return weights;
}

Tensor allocate_losses(const Pass& pass) {
  const SequenceSplit* split = pass.batch.split;
  const Index tokens = split != nullptr ? split->tokens() : pass.batch.size();
  return pass.persistent.allocate("token losses", DType::f32, {tokens});
}

// `score` writes the losses of this rank's tokens.
void write_losses(const Pass& pass, const Tensor& losses, FunctionRef<void(const Tensor&)> score) {
  const SequenceSplit* split = pass.batch.split;
  if (split == nullptr) return score(losses);
  const Arena::Scope scope(pass.context.workspace());
  const Tensor own =
      pass.context.workspace().allocate("own losses", DType::f32, {pass.batch.size()});
  score(own);
  split->all_gather(pass.context, "all-gather of losses", own, losses);
}

}  // namespace

void LmHead::run(const Action& action, const Pass& pass, SavedState& saved) const {
  const bool is_backward = action.phase == Phase::backward_input;
  const bool computes_logits =
      is_backward || pass.purpose != Purpose::train || scores_forward(pass);
  if (trained_rows_ && computes_logits) trained_rows_->write_into_table(pass);
  auto& state = saved.as<State>();
  if (is_backward) return backward(pass, state);
  state = forward(pass);
}

const Targets& LmHead::targets_in(const MicroBatch& batch) const {
  return options_.depth == 0 ? batch.targets : batch.mtp[options_.depth - 1].targets;
}

LmHead::State LmHead::forward(const Pass& pass) const {
  const Tensor losses = allocate_losses(pass);
  const RmsNorm::Saved input = norm_.forward(pass, pass.residual);
  pass.outputs.heads[options_.depth] = {
      input.out, pass.batch.split != nullptr
                     ? losses.slice(0, 0, pass.batch.split->whole().real_tokens)
                     : losses};
  if (scores_forward(pass)) {
    write_losses(pass, losses, [&](const Tensor& own) {
      head_cross_entropy(pass.context, input.out, head(pass), targets_in(pass.batch), own);
    });
  } else if (pass.purpose == Purpose::generate) {
    pass.outputs.last_logits = last_logits(pass, input.out);
  }
  return {input, losses};
}

// A pass takes room for every slot, so that the plan covers any number of sequences.
Tensor LmHead::last_logits(const Pass& pass, const Tensor& hidden) const {
  const Tensor& weight = pass.parameters.value(weight_);
  const auto for_sequences = [&](std::string_view name, DType dtype, Index width) {
    return pass.persistent.allocate(name, dtype, {pass.cache->slots, width})
        .slice(0, 0, pass.cache->last_tokens.size(0));
  };
  const Tensor last = for_sequences("last hidden", hidden.dtype(), hidden.size(1));
  const Tensor logits = for_sequences("last logits", DType::f32, weight.size(0));
  gather_rows(pass.context, hidden, pass.cache->last_tokens, last);
  matmul(pass.context, last, weight.transposed(), logits);
  if (options_.soft_cap > 0)
    pointwise_forward(pass.context, head(pass).capping(), {logits}, logits);
  scale_in_place(pass.context, logits, options_.logit_scale);
  return logits;
}

void LmHead::backward(const Pass& pass, const State& state) const {
  const RmsNorm::Saved& input = state.input;
  const Tensor d_input = pass.rows(pass.transient, "head.d_input", input.out.size(1));
  const auto [d_weight, write] =
      pass.parameters.gradient(trained_rows_ ? trained_rows_->weight() : weight_);
  HeadGradients gradients{pass.loss_weights.token[options_.depth], d_input, d_weight, write};
  if (trained_rows_) gradients.runs = trained_rows_->runs();
  gradients.token_weights = token_weights(pass, pass.outputs.heads.at(options_.depth).token_losses);
  write_losses(pass, state.losses, [&](const Tensor& own) {
    head_cross_entropy(pass.context, input.out, head(pass), targets_in(pass.batch), own, gradients);
  });
  // The next depth's projection left its gradient for the same input in the residual stream.
  if (options_.feeds_mtp) copy(pass.context, pass.residual, d_input, Write::accumulate);
  fill(pass.context, pass.residual, 0);
  norm_.backward(pass, input, d_input, pass.residual);
}

// One GEMM for the logits, one for the input's gradient, and one for the weight's.
double LmHead::flops(const Action& action, const FlopInputs& inputs) const {
  if (action.phase != Phase::backward_input) return 0;
  return (inputs.is_frozen ? 2 : 3) * 2 * static_cast<double>(options_.weight_elements);
}

}  // namespace turnout
