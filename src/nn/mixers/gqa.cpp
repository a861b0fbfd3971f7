#include "nn/mixers/gqa.h"
#include "ops/elementwise.h"

namespace turnout {

Gqa::Gqa(const ModuleScope& scope, const GqaSpec& spec)
    : heads_(spec.heads),
      kv_heads_(spec.kv_heads),
      head_dim_(spec.head_dim),
      rope_(scope.declare_rope(spec.rope)),
      epsilon_(static_cast<float>(spec.norm_epsilon)),
      qkv_(scope, {{{"q_proj", heads_ * head_dim_},
                    {"k_proj", kv_heads_ * head_dim_},
                    {"v_proj", kv_heads_ * head_dim_}},
                   scope.hidden,
                   spec.qkv_bias}),
      norms_(declare_norms(scope, spec)),
      core_(scope,
            {attention_shape(spec), spec.score_scale, spec.sliding_window, spec.output_bias}) {}

Gqa::QkNorms Gqa::declare_norms(const ModuleScope& scope, const GqaSpec& spec) {
  QkNorms norms;
  for (const auto& [name, heads] : {std::pair("q_norm", spec.heads), {"k_norm", spec.kv_heads}}) {
    if (spec.qk_norm == GqaSpec::QkNorm::each_head) {
      norms.head_gains.push_back(scope.within(name).declare(
          ParameterSpec::vector("weight", spec.head_dim, Role::norm_gain, Initializer::ones)));
    } else if (spec.qk_norm == GqaSpec::QkNorm::all_heads) {
      norms.row_norms.emplace_back(scope, name, heads * spec.head_dim,
                                   static_cast<float>(spec.norm_epsilon));
    }
  }
  return norms;
}

AttentionHeads Gqa::split_heads(const Tensor& projected) const {
  const Tensor all = projected.reshaped({projected.size(0), heads_ + 2 * kv_heads_, head_dim_});
  return {all.slice(1, 0, heads_), all.slice(1, heads_, kv_heads_),
          all.slice(1, heads_ + kv_heads_, kv_heads_)};
}

Tensor Gqa::rows_of(const Tensor& projected, Side side) const {
  return side == kQueries ? projected.slice(1, 0, heads_ * head_dim_)
                          : projected.slice(1, heads_ * head_dim_, kv_heads_ * head_dim_);
}

HeadRotation Gqa::rotation(const Pass& pass, Side side) const {
  return {norms_.head_gains.empty() ? Tensor() : pass.parameters.value(norms_.head_gains[side]),
          pass.rotary_tables[rope_], pass.batch.positions, epsilon_};
}

// The norm and RoPE work in place, except that a per-head norm needs its input again on the way
// back.
void Gqa::forward(const Pass& pass, SavedState& saved, const Tensor& input) const {
  auto& state = saved.as<State>();
  state.projected = qkv_.forward(pass, state.qkv, input);
  AttentionHeads heads = split_heads(state.projected);
  for (const Side side : {kQueries, kKeys}) {
    Tensor& rotated = heads_of(heads, side);
    const Tensor raw = rotated, rows = rows_of(state.projected, side);
    if (!norms_.row_norms.empty())
      state.normed[side] = norms_.row_norms[side].forward(pass, rows, rows);
    if (!norms_.head_gains.empty())
      rotated = pass.saved.allocate("attention.rotated", pass.precision, raw.shape());
    rotate_heads_forward(pass.context, rotation(pass, side), raw, rotated);
  }
  core_.forward(pass, state.core, heads);
}

void Gqa::backward_input(const Pass& pass, SavedState& saved, const Tensor& d_out,
                         const Tensor& d_input) const {
  auto& state = saved.as<State>();
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  const Tensor d_attended = core_.backward_output(pass, state.core, d_out);
  const Tensor d_projected =
      pass.rows(pass.transient, "attention.d_projected", state.projected.size(1));
  AttentionHeads raw = split_heads(state.projected), d_heads = split_heads(d_projected);
  AttentionCore::backward_heads(pass, state.core, d_attended, d_heads);
  for (const Side side : {kQueries, kKeys}) {
    const auto [d_gain, write] = norms_.head_gains.empty()
                                     ? GradientTarget{}
                                     : pass.parameters.gradient(norms_.head_gains[side]);
    rotate_heads_backward(pass.context, rotation(pass, side), heads_of(raw, side),
                          heads_of(d_heads, side), heads_of(d_heads, side), d_gain, write);
    if (norms_.row_norms.empty()) continue;
    const Arena::Scope norm_scope(workspace);
    const Tensor d_rows = rows_of(d_projected, side);
    const Tensor d_raw = pass.rows(workspace, "attention.d_raw", d_rows.size(1));
    fill(pass.context, d_raw, 0);
    norms_.row_norms[side].backward(pass, state.normed[side], d_rows, d_raw);
    copy_part(pass.context, d_raw, d_rows);
  }
  qkv_.backward_input(pass, state.qkv, d_projected, d_input);
}

void Gqa::backward_weights(const Pass& pass, SavedState& saved) const {
  const auto& state = saved.as<State>();
  core_.backward_weights(pass, state.core);
  qkv_.backward_weights(pass, state.qkv);
}

}  // namespace turnout
