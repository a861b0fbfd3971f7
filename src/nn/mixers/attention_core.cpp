#include "nn/mixers/attention_core.h"

#include "ops/elementwise.h"

namespace turnout {

SelfAttention::SelfAttention(Parameters& parameters, const std::string& block,
                             const ModelConfig& config, Index layer)
    : site_{Node::attention, layer},
      window_(config.window_of(layer)),
      score_scale_(static_cast<float>(config.attention.score_scale)),
      norm_(parameters, site_, block + "input_layernorm.weight", config),
      grouped_(config.attention.latent
                   ? std::nullopt
                   : std::optional(GroupedHeads(parameters, site_, block + "self_attn.", config))),
      latent_(grouped_
                  ? std::nullopt
                  : std::optional(LatentHeads(parameters, site_, block + "self_attn.", config))),
      output_(parameters, site_,
              {{{block + "self_attn.o_proj", config.hidden}},
               config.attention.heads * config.attention.value_dim,
               config.attention.output_bias},
              config.finetune) {}

void SelfAttention::forward(const Pass& pass, State& state) const {
  state.input = norm_.forward(pass, pass.residual);
  const auto [queries, keys, values] = grouped_
                                           ? grouped_->forward(pass, state.grouped, state.input.out)
                                           : latent_->forward(pass, state.latent, state.input.out);
  const Index tokens = queries.size(0), heads = queries.size(1);
  const Tensor out = pass.rows(pass.saved, "attention.out", heads * values.size(2));
  state.attention = {
      .queries = queries,
      .keys = keys,
      .values = values,
      .documents = pass.batch.documents,
      .out = out.reshaped({tokens, heads, values.size(2)}),
      .log_sum_exp = pass.saved.allocate("attention.log_sum_exp", DType::f32, {heads, tokens}),
      .scale = score_scale_,
      .window = window_};
  if (pass.cache != nullptr) use_cache(pass, state.attention);
  attention_forward(pass.context, state.attention);
  output_.forward(pass, state.output, out, pass.residual, Write::accumulate);
}

// Appends the new keys and values to the cache, and attends to all of it.
void SelfAttention::use_cache(const Pass& pass, Attention& attention) const {
  const Index cached = pass.cache->length;
  const auto append = [&](const Tensor& fresh, const Tensor& store) {
    copy_part(pass.context, fresh, store.slice(0, cached, fresh.size(0)));
    return store.slice(0, 0, cached + fresh.size(0));
  };
  attention.keys = append(attention.keys, pass.cache->keys[site_.layer]);
  attention.values = append(attention.values, pass.cache->values[site_.layer]);
}

void SelfAttention::backward_input(const Pass& pass, State& state) const {
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  const Tensor d_attended = pass.rows(workspace, "attention.d_out", state.output.input.size(1));
  const Tensor d_input = pass.rows(workspace, "attention.d_input", pass.residual.size(1));
  output_.backward_input(pass, state.output, branch_gradient(pass), d_attended);
  const auto attend_back = [&](const AttentionHeads& gradients) {
    attention_backward(pass.context, state.attention,
                       d_attended.reshaped(state.attention.out.shape()), gradients);
  };
  grouped_ ? grouped_->backward_input(pass, state.grouped, attend_back, d_input)
           : latent_->backward_input(pass, state.latent, attend_back, d_input);
  norm_.backward(pass, state.input, d_input, pass.residual);
}

void SelfAttention::backward_weights(const Pass& pass, const State& state) const {
  output_.backward_weights(pass, state.output);
  grouped_ ? grouped_->backward_weights(pass, state.grouped)
           : latent_->backward_weights(pass, state.latent);
}

}  // namespace turnout
