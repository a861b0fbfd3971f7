#include "nn/mixers/mla.h"

#include "ops/elementwise.h"

namespace turnout {

LatentHeads::Narrowing LatentHeads::narrowing(Parameters& parameters, NodeId site,
                                              const std::string& module, const std::string& norm,
                                              Index rank, Index extra, const ModelConfig& config) {
  constexpr float kEpsilon = 1e-6F;  // transformers does not use rms_norm_eps here.
  return {{parameters,
           site,
           {{{module, rank + extra}}, config.hidden, config.attention.input_bias},
           config.finetune},
          {parameters, site, norm + ".weight", rank, kEpsilon}};
}

LatentHeads::LatentHeads(Parameters& parameters, NodeId site, const std::string& name,
                         const ModelConfig& config)
    : heads_(config.attention.heads),
      turning_(config.attention.rope.width()),
      still_(config.attention.head_dim - turning_),
      value_dim_(config.attention.value_dim),
      latent_(*config.attention.latent),
      query_(latent_.query_rank == 0
                 ? std::nullopt
                 : std::optional(narrowing(parameters, site, name + "q_a_proj",
                                           name + "q_a_layernorm", latent_.query_rank, 0, config))),
      query_up_(parameters, site,
                {{{name + (query_ ? "q_b_proj" : "q_proj"), heads_ * (still_ + turning_)}},
                 query_ ? latent_.query_rank : config.hidden},
                config.finetune),
      key_(narrowing(parameters, site, name + "kv_a_proj_with_mqa", name + "kv_a_layernorm",
                     latent_.key_rank, turning_, config)),
      key_up_(parameters, site,
              {{{name + "kv_b_proj", heads_ * (still_ + value_dim_)}}, latent_.key_rank},
              config.finetune) {}

Tensor LatentHeads::shared_end(const Tensor& narrow) const {
  return narrow.reshaped({narrow.size(0), 1, narrow.size(1)}).slice(2, latent_.key_rank, turning_);
}

void LatentHeads::turn(const Pass& pass, Turn direction, const Tensor& queries,
                       const Tensor& narrow) const {
  for (const Tensor& ends : {queries.slice(2, still_, turning_), shared_end(narrow)}) {
    rotate_in_place(pass.context, {{}, pass.rotary_table, pass.batch.positions},
                    latent_.interleaved ? Pairing::neighbours : Pairing::halves, direction, ends);
  }
}

AttentionHeads LatentHeads::forward(const Pass& pass, State& state, const Tensor& input) const {
  if (query_) {
    const Tensor latent = query_->down.forward(pass, state.query_down, input);
    state.query_latent = query_->norm.forward(pass, latent, latent);
  }
  const Tensor queries =
      by_head(query_up_.forward(pass, state.query_up, query_ ? state.query_latent.out : input));
  const Tensor narrow = key_.down.forward(pass, state.key_down, input);
  const Tensor latent = narrow.slice(1, 0, latent_.key_rank);
  state.key_latent = key_.norm.forward(pass, latent, latent);
  const Tensor wide = by_head(key_up_.forward(pass, state.key_up, latent));
  turn(pass, Turn::forward, queries, narrow);

  const Tensor keys = pass.saved.allocate("attention.keys", pass.precision, queries.shape());
  copy_part(pass.context, wide.slice(2, 0, still_), keys.slice(2, 0, still_));
  copy_part(pass.context, shared_end(narrow), keys.slice(2, still_, turning_));
  return {queries, keys, wide.slice(2, still_, value_dim_)};
}

void LatentHeads::backward_input(const Pass& pass, State& state,
                                 FunctionRef<void(const AttentionHeads&)> attend_back,
                                 const Tensor& d_input) const {
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  const auto d_out_of = [&](const Linear& linear) {
    return pass.rows(pass.transient, "attention.d_projected", linear.output_width(pass));
  };
  const Tensor d_queries = d_out_of(query_up_), d_wide = d_out_of(key_up_),
               d_narrow = d_out_of(key_.down);
  const Tensor d_keys = by_head(pass.rows(workspace, "attention.d_keys", d_queries.size(1)));
  attend_back({by_head(d_queries), d_keys, by_head(d_wide).slice(2, still_, value_dim_)});
  fill(pass.context, d_narrow, 0);
  copy_part(pass.context, d_keys.slice(2, 0, still_), by_head(d_wide).slice(2, 0, still_));
  copy_part(pass.context, d_keys.slice(2, still_, turning_), shared_end(d_narrow));
  turn(pass, Turn::back, by_head(d_queries), d_narrow);

  const Tensor d_key_latent = pass.rows(workspace, "attention.d_latent", latent_.key_rank);
  key_up_.backward_input(pass, state.key_up, d_wide, d_key_latent);
  key_.norm.backward(pass, state.key_latent, d_key_latent, d_narrow.slice(1, 0, latent_.key_rank));
  key_.down.backward_input(pass, state.key_down, d_narrow, d_input);
  if (!query_)
    return query_up_.backward_input(pass, state.query_up, d_queries, d_input, Write::accumulate);

  const Tensor d_query_latent = pass.rows(workspace, "attention.d_latent", latent_.query_rank);
  const Tensor d_unnormed = d_out_of(query_->down);
  query_up_.backward_input(pass, state.query_up, d_queries, d_query_latent);
  fill(pass.context, d_unnormed, 0);
  query_->norm.backward(pass, state.query_latent, d_query_latent, d_unnormed);
  query_->down.backward_input(pass, state.query_down, d_unnormed, d_input, Write::accumulate);
}

void LatentHeads::backward_weights(const Pass& pass, const State& state) const {
  if (query_) query_->down.backward_weights(pass, state.query_down);
  query_up_.backward_weights(pass, state.query_up);
  key_.down.backward_weights(pass, state.key_down);
  key_up_.backward_weights(pass, state.key_up);
}

}  // namespace turnout
