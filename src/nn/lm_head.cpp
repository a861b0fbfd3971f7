#include "nn/lm_head.h"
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
  const Tensor weights = pass.transient.allocate("token weights", DType::f32, losses.shape());
  if (!pass.loss_weights.weigh_tokens) return {};
  std::vector<float> values(losses.size(0));
  pass.context.backend().download(losses, {values.data(), DType::f32, losses.shape()});
  values = pass.loss_weights.weigh_tokens(pass.outputs.microbatch, values);
  pass.context.backend().upload({values.data(), DType::f32, losses.shape()}, weights);
  return weights;
}

}  // namespace

void LmHead::run(const Action& action, const Pass& pass, SavedState& saved) const {
  const bool is_backward = action.phase == Phase::backward_input;
  const bool computes_logits =
      is_backward || pass.purpose != Purpose::train || scores_forward(pass);
  if (trained_rows_ && computes_logits) trained_rows_->write_into_table(pass);
  auto& input = saved.as<RmsNorm::Saved>();
  if (is_backward) return backward(pass, input);
  input = forward(pass);
}

const Targets& LmHead::targets_in(const MicroBatch& batch) const {
  return options_.depth == 0 ? batch.targets : batch.mtp[options_.depth - 1].targets;
}

RmsNorm::Saved LmHead::forward(const Pass& pass) const {
  const Index tokens = pass.batch.size();
  const Tensor losses = pass.persistent.allocate("token losses", DType::f32, {tokens});
  const RmsNorm::Saved input = norm_.forward(pass, pass.residual);
  pass.outputs.heads[options_.depth] = {input.out, losses};
  if (scores_forward(pass)) {
    head_cross_entropy(pass.context, input.out, head(pass), targets_in(pass.batch), losses);
  } else if (pass.purpose == Purpose::generate) {
    pass.outputs.last_logits = last_logits(pass, input.out);
  }
  return input;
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

void LmHead::backward(const Pass& pass, const RmsNorm::Saved& input) const {
  const Tensor d_input = pass.rows(pass.transient, "head.d_input", input.out.size(1));
  const auto [d_weight, write] =
      pass.parameters.gradient(trained_rows_ ? trained_rows_->weight() : weight_);
  HeadGradients gradients{pass.loss_weights.token[options_.depth], d_input, d_weight, write};
  if (trained_rows_) gradients.runs = trained_rows_->runs();
  const Tensor& losses = pass.outputs.heads.at(options_.depth).token_losses;
  gradients.token_weights = token_weights(pass, losses);
  head_cross_entropy(pass.context, input.out, head(pass), targets_in(pass.batch), losses,
                     gradients);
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
