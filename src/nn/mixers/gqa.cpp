#include "nn/mixers/gqa.h"

#include "ops/elementwise.h"
#include "ops/pointwise.h"

namespace turnout {
namespace {

Linear::Layout gqa_input(const GqaSpec& spec, Index hidden) {
  Linear::Layout layout{{{"q_proj", spec.heads * spec.head_dim * (spec.has_output_gate ? 2 : 1)},
                         {"k_proj", spec.kv_heads * spec.head_dim}},
                        hidden,
                        spec.qkv_bias};
  if (spec.values != GqaSpec::Values::normed_keys)
    layout.modules.emplace_back("v_proj", spec.kv_heads * spec.head_dim);
  return layout;
}

}  // namespace

Gqa::Gqa(const ModuleScope& scope, const GqaSpec& spec)
    : spec_(spec),
      rope_(spec.rope.dim() > 0 ? scope.declare_rope(spec.rope) : -1),
      is_rope_fused_(spec.rope.dim() == spec.head_dim && !spec.has_output_gate &&
                     !spec.has_zero_centered_norms),
      qkv_(scope, gqa_input(spec, scope.hidden)),
      norms_(declare_norms(scope)),
      core_(scope, {attention_shape(spec), spec.score_scale, spec.sliding_window, spec.output_bias,
                    spec.has_sinks, spec.output_name}) {
  // The other ways to rotate keys overwrite them.
  expect(spec.values != GqaSpec::Values::normed_keys || spec.qk_norm == GqaSpec::QkNorm::each_head);
}

Gqa::Norms Gqa::declare_norms(const ModuleScope& scope) const {
  Norms norms;
  const NormSpec norm{static_cast<float>(spec_.norm_epsilon), spec_.has_zero_centered_norms};
  for (const auto& [name, heads] : {std::pair("q_" + spec_.norm_suffix, spec_.heads),
                                    {"k_" + spec_.norm_suffix, spec_.kv_heads}}) {
    if (spec_.qk_norm == GqaSpec::QkNorm::all_heads) {
      norms.rows.emplace_back(scope, name, heads * spec_.head_dim, norm);
    } else if (spec_.qk_norm == GqaSpec::QkNorm::each_head && is_rope_fused_) {
      norms.fused_gains.push_back(scope.within(name).declare(
          ParameterSpec::vector("weight", spec_.head_dim, Role::norm_gain, Initializer::ones)));
    } else if (spec_.qk_norm == GqaSpec::QkNorm::each_head) {
      norms.heads.emplace_back(scope, name, spec_.head_dim, norm);
    }
  }
  if (spec_.values != GqaSpec::Values::projected)
    norms.values.emplace(spec_.head_dim, norm.epsilon, 1.0F);
  return norms;
}

Tensor Gqa::rows_of(const Tensor& projected, Side side) const {
  const Index queries = spec_.heads * spec_.head_dim * (spec_.has_output_gate ? 2 : 1);
  return side == kQueries ? projected.slice(1, 0, queries)
                          : projected.slice(1, queries, spec_.kv_heads * spec_.head_dim);
}

// Without `v_proj` the last columns are the keys.
AttentionHeads Gqa::split_heads(const Tensor& projected) const {
  const Index values = spec_.kv_heads * spec_.head_dim;
  return {rows_of(projected, kQueries).by_head(spec_.heads).slice(2, 0, spec_.head_dim),
          rows_of(projected, kKeys).by_head(spec_.kv_heads),
          projected.slice(1, projected.size(1) - values, values).by_head(spec_.kv_heads)};
}

Tensor Gqa::gate_in(const Tensor& projected) const {
  if (!spec_.has_output_gate) return {};
  return rows_of(projected, kQueries).by_head(spec_.heads).slice(2, spec_.head_dim, spec_.head_dim);
}

HeadRotation Gqa::rotation(const Pass& pass, Side side) const {
  return {norms_.fused_gains.empty() ? Tensor() : pass.parameters.value(norms_.fused_gains[side]),
          pass.rotary_tables[rope_], pass.batch.positions, static_cast<float>(spec_.norm_epsilon)};
}

// RoPE works in place, except that a per-head norm needs its input again on the way back.
Tensor Gqa::norm_and_rotate(const Pass& pass, State& state, Side side, const Tensor& raw) const {
  Tensor out = raw;
  if (is_rope_fused_) {
    if (!norms_.fused_gains.empty())
      out = pass.saved.allocate("attention.rotated", pass.precision, raw.shape());
    rotate_heads_forward(pass.context, rotation(pass, side), raw, out);
    return out;
  }
  if (!norms_.heads.empty()) {
    state.normed[side] = norms_.heads[side].forward_heads(pass, raw);
    out = state.normed[side].out;
  }
  rotate_part(pass, side, RopeDirection::forward, out);
  return out;
}

void Gqa::rotate_part(const Pass& pass, Side side, RopeDirection direction,
                      const Tensor& heads) const {
  if (rope_ < 0) return;
  rotate_in_place(pass.context, rotation(pass, side), Pairing::halves, direction,
                  heads.slice(2, 0, spec_.rope.dim()));
}

void Gqa::norm_and_rotate_backward(const Pass& pass, const State& state, Side side,
                                   const Tensor& raw, const Tensor& d_heads) const {
  if (is_rope_fused_) {
    const auto [d_gain, write] = norms_.fused_gains.empty()
                                     ? GradientTarget{}
                                     : pass.parameters.gradient(norms_.fused_gains[side]);
    return rotate_heads_backward(pass.context, rotation(pass, side), raw, d_heads, d_heads, d_gain,
                                 write);
  }
  rotate_part(pass, side, RopeDirection::inverse, d_heads);
  if (!norms_.heads.empty())
    norms_.heads[side].backward_heads(pass, state.normed[side], d_heads, d_heads);
}

void Gqa::forward(const Pass& pass, SavedState& saved, const Tensor& input) const {
  auto& state = saved.as<State>();
  state.clipped = state.projected = qkv_.forward(pass, state.qkv, input);
  for (const Side side : {kQueries, kKeys}) {
    const Tensor rows = rows_of(state.projected, side);
    if (!norms_.rows.empty()) state.normed[side] = norms_.rows[side].forward(pass, rows, rows);
  }
  if (spec_.clip > 0) {
    state.clipped = pass.rows(pass.saved, "attention.clipped", qkv_.output_width());
    pointwise_forward(pass.context, clipping(), {state.projected}, state.clipped);
  }
  AttentionHeads heads = split_heads(state.clipped);
  if (norms_.values) {
    state.values = norms_.values->forward_heads(pass, heads.values);
    heads.values = state.values.out;
  }
  heads.queries = norm_and_rotate(pass, state, kQueries, heads.queries);
  heads.keys = norm_and_rotate(pass, state, kKeys, heads.keys);
  core_.forward(pass, state.core, heads, gate_in(state.projected));
}

void Gqa::backward_input(const Pass& pass, SavedState& saved, const Tensor& d_out,
                         const Tensor& d_input) const {
  auto& state = saved.as<State>();
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  const Tensor d_attended = core_.backward_output(pass, state.core, d_out);
  const Tensor d_projected =
      pass.rows(pass.transient, "attention.d_projected", qkv_.output_width());
  const AttentionHeads raw = split_heads(state.clipped), d_raw = split_heads(d_projected);
  const bool values_are_keys = spec_.values == GqaSpec::Values::normed_keys;
  const Tensor d_values =
      values_are_keys ? workspace.allocate("attention.d_values", pass.precision, raw.values.shape())
                      : d_raw.values;
  core_.backward_heads(pass, state.core, d_attended, {d_raw.queries, d_raw.keys, d_values},
                       gate_in(d_projected));
  norm_and_rotate_backward(pass, state, kQueries, raw.queries, d_raw.queries);
  norm_and_rotate_backward(pass, state, kKeys, raw.keys, d_raw.keys);
  if (norms_.values) {
    norms_.values->backward_heads(pass, state.values, d_values, d_raw.values,
                                  values_are_keys ? Write::accumulate : Write::overwrite);
  }
  if (spec_.clip > 0)
    pointwise_backward(pass.context, clipping(), {state.projected}, d_projected, {d_projected});
  for (const Side side : {kQueries, kKeys}) {
    if (norms_.rows.empty()) break;
    const Arena::Scope norm_scope(workspace);
    const Tensor d_rows = rows_of(d_projected, side);
    const Tensor d_unnormed = pass.rows(workspace, "attention.d_raw", d_rows.size(1));
    fill(pass.context, d_unnormed, 0);
    norms_.rows[side].backward(pass, state.normed[side], d_rows, d_unnormed);
    copy_part(pass.context, d_unnormed, d_rows);
  }
  qkv_.backward_input(pass, state.qkv, d_projected, d_input);
}

void Gqa::backward_weights(const Pass& pass, SavedState& saved) const {
  const auto& state = saved.as<State>();
  core_.backward_weights(pass, state.core);
  qkv_.backward_weights(pass, state.qkv);
}

}  // namespace turnout
