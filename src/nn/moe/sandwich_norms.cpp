#include "nn/moe/sandwich_norms.h"

#include <array>

#include "ops/elementwise.h"
#include "ops/pointwise.h"

namespace turnout {

SandwichNorms::SandwichNorms(const ModuleScope& block, const NormSpec& norm, bool is_moe,
                             bool has_shared)
    : sum_norm_(block, "post_feedforward_layernorm", block.hidden, norm),
      layer_scalar_(block.declare(
          ParameterSpec::vector("layer_scalar", 1, Role::constant, Initializer::ones))) {
  if (is_moe) routed_norm_.emplace(block, "post_feedforward_layernorm_2", block.hidden, norm);
  if (has_shared) shared_norm_.emplace(block, "post_feedforward_layernorm_1", block.hidden, norm);
}

SandwichNorms::Normed SandwichNorms::normalize(const Pass& pass, const Parts& parts) const {
  const Pass in_workspace = pass.saving_in(pass.context.workspace());
  Normed normed;
  if (routed_norm_) normed.routed = routed_norm_->forward(in_workspace, parts.routed);
  const Tensor& sum = routed_norm_ ? normed.routed.out : parts.routed;
  if (shared_norm_) {
    normed.shared = shared_norm_->forward(in_workspace, parts.shared);
    copy(pass.context, normed.shared.out, sum, Write::accumulate);
  }
  normed.sum = sum_norm_.forward(in_workspace, sum);
  return normed;
}

// Only the device can read the scalar, so it is broadcast to a row that every token then uses.
void SandwichNorms::scale_residual(const Pass& pass) const {
  const Tensor& residual = pass.residual;
  const Tensor row =
      pass.context.workspace().allocate("layer_scalar", DType::f32, {1, residual.size(1), 1});
  copy_part(pass.context, pass.parameters.value(layer_scalar_).reshaped({1, 1, 1}), row);
  const Tensor factor =
      Tensor::strided(row.data(), DType::f32, std::array{residual.size(0), residual.size(1)},
                      std::array<Index, 2>{0, 1}, row.device());
  pointwise_forward(pass.context, {}, {residual, factor}, residual);
}

void SandwichNorms::forward(const Pass& pass, const Parts& parts) const {
  const Arena::Scope scope(pass.context.workspace());
  copy(pass.context, normalize(pass, parts).sum.out, pass.residual, Write::accumulate);
  scale_residual(pass);
}

SandwichNorms::Parts SandwichNorms::backward(const Pass& pass, const Parts& parts) const {
  const Arena::Scope scope(pass.context.workspace());
  scale_residual(pass);
  const Normed normed = normalize(pass, parts);
  const Tensor d_sum = sum_norm_.input_gradient(pass, normed.sum, pass.residual);
  return {routed_norm_ ? routed_norm_->input_gradient(pass, normed.routed, d_sum) : d_sum,
          shared_norm_ ? shared_norm_->input_gradient(pass, normed.shared, d_sum) : Tensor()};
}

}  // namespace turnout
