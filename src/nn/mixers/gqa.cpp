#include "nn/mixers/gqa.h"

#include "ops/elementwise.h"

namespace turnout {
namespace {

Tensor& side_of(AttentionHeads& heads, int side) { return side == 0 ? heads.queries : heads.keys; }

}  // namespace

GroupedHeads::GroupedHeads(Parameters& parameters, NodeId site, const std::string& name,
                           const ModelConfig& config)
    : heads_(config.attention.heads),
      kv_heads_(config.attention.kv_heads),
      head_dim_(config.attention.head_dim),
      epsilon_(static_cast<float>(config.norm_epsilon)),
      projection_(parameters, site,
                  {{{name + "q_proj", heads_ * head_dim_},
                    {name + "k_proj", kv_heads_ * head_dim_},
                    {name + "v_proj", kv_heads_ * head_dim_}},
                   config.hidden,
                   config.attention.input_bias},
                  config.finetune) {
  for (const auto& [gain, heads] :
       {std::pair(name + "q_norm.weight", heads_), {name + "k_norm.weight", kv_heads_}}) {
    if (config.attention.head_norm == Family::HeadNorm::each_head) {
      head_gains_.push_back(parameters.declare(site, gain, {head_dim_}, ParameterKind::gain));
    } else if (config.attention.head_norm == Family::HeadNorm::all_heads) {
      whole_norms_.emplace_back(parameters, site, gain, heads * head_dim_, epsilon_);
    }
  }
}

AttentionHeads GroupedHeads::split(const Tensor& projected) const {
  const Tensor all = projected.reshaped({projected.size(0), heads_ + 2 * kv_heads_, head_dim_});
  return {all.slice(1, 0, heads_), all.slice(1, heads_, kv_heads_),
          all.slice(1, heads_ + kv_heads_, kv_heads_)};
}

Tensor GroupedHeads::joined(const Tensor& projected, int side) const {
  return projected.slice(1, side * heads_ * head_dim_,
                         (side == 0 ? heads_ : kv_heads_) * head_dim_);
}

HeadRotation GroupedHeads::rotation(const Pass& pass, int side) const {
  return {head_gains_.empty() ? Tensor() : pass.parameters.value(head_gains_[side]),
          pass.rotary_table, pass.batch.positions, epsilon_};
}

// All is done in place, unless the norm of each head needs its input again.
AttentionHeads GroupedHeads::forward(const Pass& pass, State& state, const Tensor& input) const {
  state.projected = projection_.forward(pass, state.projection, input);
  AttentionHeads heads = split(state.projected);
  for (const int side : {0, 1}) {
    const Tensor raw = side_of(heads, side), rows = joined(state.projected, side);
    if (!whole_norms_.empty()) state.normed[side] = whole_norms_[side].forward(pass, rows, rows);
    if (!head_gains_.empty())
      side_of(heads, side) = pass.saved.allocate("attention.rotated", pass.precision, raw.shape());
    rotate_heads_forward(pass.context, rotation(pass, side), raw, side_of(heads, side));
  }
  return heads;
}

void GroupedHeads::backward_input(const Pass& pass, State& state,
                                  FunctionRef<void(const AttentionHeads&)> attend_back,
                                  const Tensor& d_input) const {
  const Tensor d_projected =
      pass.rows(pass.transient, "attention.d_projected", state.projected.size(1));
  AttentionHeads raw = split(state.projected), d = split(d_projected);
  attend_back(d);
  for (const int side : {0, 1}) {
    const auto [d_gain, write] =
        head_gains_.empty() ? GradientTarget{} : pass.parameters.gradient(head_gains_[side]);
    rotate_heads_backward(pass.context, rotation(pass, side), side_of(raw, side), side_of(d, side),
                          side_of(d, side), d_gain, write);
    if (whole_norms_.empty()) continue;
    const Arena::Scope scope(pass.context.workspace());
    const Tensor d_rows = joined(d_projected, side);
    const Tensor d_raw = pass.rows(pass.context.workspace(), "attention.d_raw", d_rows.size(1));
    fill(pass.context, d_raw, 0);
    whole_norms_[side].backward(pass, state.normed[side], d_rows, d_raw);
    copy_part(pass.context, d_raw, d_rows);
  }
  projection_.backward_input(pass, state.projection, d_projected, d_input);
}

void GroupedHeads::backward_weights(const Pass& pass, const State& state) const {
  projection_.backward_weights(pass, state.projection);
}

}  // namespace turnout
