#include "nn/mixers/mla.h"
#include "ops/elementwise.h"

namespace turnout {
namespace {

constexpr NormSpec kLatentNorm{1e-6F};  // transformers does not use rms_norm_eps for these norms.

}  // namespace

Mla::Mla(const ModuleScope& scope, const MlaSpec& spec)
    : layer_(scope.node.layer),
      heads_(spec.heads),
      q_rank_(spec.q_rank),
      kv_rank_(spec.kv_rank),
      nope_dim_(spec.nope_dim),
      rope_dim_(spec.rope.dim()),
      value_dim_(spec.value_dim),
      rope_(scope.declare_rope(spec.rope)),
      pairing_(spec.rope_interleaved ? Pairing::neighbours : Pairing::halves),
      q_down_(q_rank_ == 0 ? std::nullopt
                           : std::optional(DownProjection{
                                 {scope, {{{"q_a_proj", q_rank_}}, scope.hidden, spec.has_bias}},
                                 {scope, "q_a_layernorm", q_rank_, kLatentNorm}})),
      q_up_(scope, {{{q_down_ ? "q_b_proj" : "q_proj", heads_ * spec.head_dim()}},
                    q_down_ ? q_rank_ : scope.hidden}),
      kv_down_{
          {scope, {{{"kv_a_proj_with_mqa", kv_rank_ + rope_dim_}}, scope.hidden, spec.has_bias}},
          {scope, "kv_a_layernorm", kv_rank_, kLatentNorm}},
      kv_up_(scope, {{{"kv_b_proj", heads_ * (nope_dim_ + value_dim_)}}, kv_rank_}),
      core_(scope, {attention_shape(spec), spec.score_scale, 0, spec.has_bias}) {}

Tensor Mla::k_rope_in(const Tensor& compressed) const {
  return compressed.reshaped({compressed.size(0), 1, compressed.size(1)})
      .slice(2, kv_rank_, rope_dim_);
}

void Mla::rotate(const Pass& pass, RopeDirection direction, const Tensor& queries,
                 const Tensor& compressed) const {
  for (const Tensor& part : {queries.slice(2, nope_dim_, rope_dim_), k_rope_in(compressed)}) {
    rotate_in_place(pass.context, {{}, pass.rotary_tables[rope_], pass.batch.positions}, pairing_,
                    direction, part);
  }
}

void Mla::forward(const Pass& pass, SavedState& saved, const Tensor& input) const {
  auto& state = saved.as<State>();
  if (q_down_) {
    const Tensor latent = q_down_->linear.forward(pass, state.q_down, input);
    state.q_latent = q_down_->norm.forward(pass, latent, latent);
  }
  const Tensor queries =
      q_up_.forward(pass, state.q_up, q_down_ ? state.q_latent.out : input).by_head(heads_);
  const Tensor compressed = kv_down_.linear.forward(pass, state.kv_down, input);
  const Tensor latent = compressed.slice(1, 0, kv_rank_);
  state.kv_latent = kv_down_.norm.forward(pass, latent, latent);
  rotate(pass, RopeDirection::forward, queries, compressed);
  if (pass.cache == nullptr)
    return core_.forward(pass, state.core, expand(pass, state.kv_up, queries, compressed));
  const Tensor out = core_.allocate_out(pass);
  attend_cached(pass, queries, compressed, out);
  core_.project_out(pass, state.core, out);
}

AttentionHeads Mla::expand(const Pass& pass, Linear::State& state, const Tensor& queries,
                           const Tensor& compressed) const {
  const Index rows = compressed.size(0);
  const Tensor projected =
      pass.saved.allocate("attention.expanded", pass.precision, {rows, kv_up_.output_width()});
  kv_up_.forward(pass, state, compressed.slice(1, 0, kv_rank_), projected);
  // [rows, heads, nope_dim + value_dim]: each head's k_nope, then its value.
  const Tensor expanded = projected.by_head(heads_);
  // k = [k_nope, k_rope], with k_rope broadcast over the heads.
  const Tensor keys =
      pass.saved.allocate("attention.keys", pass.precision, queries.shape().with(0, rows));
  copy_part(pass.context, expanded.slice(2, 0, nope_dim_), keys.slice(2, 0, nope_dim_));
  copy_part(pass.context, k_rope_in(compressed), keys.slice(2, nope_dim_, rope_dim_));
  return {queries, keys, expanded.slice(2, nope_dim_, value_dim_)};
}

void Mla::backward_input(const Pass& pass, SavedState& saved, const Tensor& d_out,
                         const Tensor& d_input) const {
  auto& state = saved.as<State>();
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  const Tensor d_attended = core_.backward_output(pass, state.core, d_out);
  // These are transient, not workspace, because backward_weights reads them.
  const auto d_out_of = [&](const Linear& linear) {
    return pass.rows(pass.transient, "attention.d_projected", linear.output_width());
  };
  const Tensor d_queries = d_out_of(q_up_), d_expanded = d_out_of(kv_up_),
               d_compressed = d_out_of(kv_down_.linear);
  const Tensor d_keys = pass.rows(workspace, "attention.d_keys", d_queries.size(1)).by_head(heads_);
  core_.backward_heads(pass, state.core, d_attended,
                       {d_queries.by_head(heads_), d_keys,
                        d_expanded.by_head(heads_).slice(2, nope_dim_, value_dim_)});

  // The broadcast's gradient is a sum: d_k_rope = Σ over heads of d_k[:, head, nope_dim:].
  fill(pass.context, d_compressed, 0);
  copy_part(pass.context, d_keys.slice(2, 0, nope_dim_),
            d_expanded.by_head(heads_).slice(2, 0, nope_dim_));
  copy_part(pass.context, d_keys.slice(2, nope_dim_, rope_dim_), k_rope_in(d_compressed));
  rotate(pass, RopeDirection::inverse, d_queries.by_head(heads_), d_compressed);

  const Tensor d_kv_latent = pass.rows(workspace, "attention.d_latent", kv_rank_);
  kv_up_.backward_input(pass, state.kv_up, d_expanded, d_kv_latent);
  kv_down_.norm.backward(pass, state.kv_latent, d_kv_latent, d_compressed.slice(1, 0, kv_rank_));
  kv_down_.linear.backward_input(pass, state.kv_down, d_compressed, d_input);
  if (!q_down_)
    return q_up_.backward_input(pass, state.q_up, d_queries, d_input, Write::accumulate);

  const Tensor d_q_latent = pass.rows(workspace, "attention.d_latent", q_rank_);
  const Tensor d_unnormed = d_out_of(q_down_->linear);
  q_up_.backward_input(pass, state.q_up, d_queries, d_q_latent);
  fill(pass.context, d_unnormed, 0);
  q_down_->norm.backward(pass, state.q_latent, d_q_latent, d_unnormed);
  q_down_->linear.backward_input(pass, state.q_down, d_unnormed, d_input, Write::accumulate);
}

void Mla::backward_weights(const Pass& pass, SavedState& saved) const {
  const auto& state = saved.as<State>();
  core_.backward_weights(pass, state.core);
  if (q_down_) q_down_->linear.backward_weights(pass, state.q_down);
  q_up_.backward_weights(pass, state.q_up);
  kv_down_.linear.backward_weights(pass, state.kv_down);
  kv_up_.backward_weights(pass, state.kv_up);
}

double Mla::flops(Phase phase, Index seq_len) const {
  return (q_down_ ? q_down_->linear.flops() : 0) + q_up_.flops() + kv_down_.linear.flops() +
         kv_up_.flops() + core_.flops(phase, seq_len);
}

}  // namespace turnout
