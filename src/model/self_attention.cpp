#include "model/self_attention.h"

#include "kernels/elementwise.h"
#include "kernels/gemm.h"

namespace turnout {

SelfAttention::SelfAttention(Parameters& parameters, const std::string& block,
                             const ModelConfig& config, Index layer)
    : layer_(layer),
      heads_(config.heads),
      kv_heads_(config.kv_heads),
      head_dim_(config.head_dim),
      epsilon_(static_cast<float>(config.norm_epsilon)),
      norm_(parameters, {Node::attention, layer}, block + "input_layernorm.weight", config),
      projection_(
          parameters.declare_stacked({Node::attention, layer},
                                     {{block + "self_attn.q_proj.weight", heads_ * head_dim_},
                                      {block + "self_attn.k_proj.weight", kv_heads_ * head_dim_},
                                      {block + "self_attn.v_proj.weight", kv_heads_ * head_dim_}},
                                     config.hidden)),
      query_gain_(parameters.declare({Node::attention, layer}, block + "self_attn.q_norm.weight",
                                     {head_dim_}, ParameterKind::gain)),
      key_gain_(parameters.declare({Node::attention, layer}, block + "self_attn.k_norm.weight",
                                   {head_dim_}, ParameterKind::gain)),
      output_(parameters.declare({Node::attention, layer}, block + "self_attn.o_proj.weight",
                                 {config.hidden, heads_ * head_dim_})) {}

SelfAttention::Heads SelfAttention::split(const Tensor& projected) const {
  const Tensor all = projected.reshaped({projected.size(0), heads_ + 2 * kv_heads_, head_dim_});
  return {all.slice(1, 0, heads_), all.slice(1, heads_, kv_heads_),
          all.slice(1, heads_ + kv_heads_, kv_heads_)};
}

HeadRotation SelfAttention::rotation(const Pass& pass, WeightId gain) const {
  return {pass.parameters.value(gain), pass.rotary_table, pass.batch.positions, epsilon_};
}

void SelfAttention::forward(const Pass& pass, State& state) const {
  Context& context = pass.context;
  const Index tokens = pass.batch.size();
  const Tensor& projection = pass.parameters.value(projection_);
  state.input = norm_.forward(pass);
  state.projected = pass.rows(pass.saved, "attention.projected", projection.size(0));
  matmul(context, state.input.out, projection.transposed(), state.projected);

  const Heads raw = split(state.projected);
  state.attention = {
      .queries = pass.saved.allocate("attention.queries", pass.precision, raw.queries.shape()),
      .keys = pass.saved.allocate("attention.keys", pass.precision, raw.keys.shape()),
      .values = raw.values,
      .documents = pass.batch.documents,
      .out = pass.saved.allocate("attention.out", pass.precision, raw.queries.shape()),
      .log_sum_exp = pass.saved.allocate("attention.log_sum_exp", DType::f32, {heads_, tokens})};
  rotate_heads_forward(context, rotation(pass, query_gain_), raw.queries, state.attention.queries);
  rotate_heads_forward(context, rotation(pass, key_gain_), raw.keys, state.attention.keys);
  if (pass.cache != nullptr) use_cache(pass, state.attention);
  attention_forward(context, state.attention);
  matmul(context, state.attention.out.reshaped({tokens, heads_ * head_dim_}),
         pass.parameters.value(output_).transposed(), pass.stream, Write::accumulate);
}

// Appends the new keys and values to the cache, and attends to all of it.
void SelfAttention::use_cache(const Pass& pass, Attention& attention) const {
  const Index cached = pass.cache->length;
  const auto append = [&](const Tensor& fresh, const Tensor& store) {
    for (Index token = 0; token < fresh.size(0); ++token) {
      copy(pass.context, fresh[token], store[cached + token]);
    }
    return store.slice(0, 0, cached + fresh.size(0));
  };
  attention.keys = append(attention.keys, pass.cache->keys[layer_]);
  attention.values = append(attention.values, pass.cache->values[layer_]);
}

void SelfAttention::backward_input(const Pass& pass, State& state) const {
  Context& context = pass.context;
  state.d_out = branch_gradient(pass);
  state.d_projected = pass.rows(pass.transient, "attention.d_projected", state.projected.size(1));
  const Arena::Scope scope(context.workspace());
  const Tensor d_heads = pass.rows(context.workspace(), "attention.d_heads", heads_ * head_dim_);
  matmul(context, state.d_out, pass.parameters.value(output_), d_heads);

  const Heads raw = split(state.projected);
  const Heads d = split(state.d_projected);
  attention_backward(context, state.attention, d_heads.reshaped(raw.queries.shape()),
                     {d.queries, d.keys, d.values});
  const auto unrotate = [&](WeightId gain, const Tensor& input, const Tensor& gradient) {
    const auto [d_gain, write] = pass.parameters.gradient(gain);
    rotate_heads_backward(context, rotation(pass, gain), input, gradient, gradient, d_gain, write);
  };
  unrotate(query_gain_, raw.queries, d.queries);
  unrotate(key_gain_, raw.keys, d.keys);

  const Tensor d_input = pass.rows(context.workspace(), "attention.d_input", pass.stream.size(1));
  matmul(context, state.d_projected, pass.parameters.value(projection_), d_input);
  norm_.backward(pass, state.input, d_input);
}

void SelfAttention::backward_weights(const Pass& pass, const State& state) const {
  linear_weight_gradient(pass, output_, state.d_out,
                         state.attention.out.reshaped({pass.batch.size(), heads_ * head_dim_}));
  linear_weight_gradient(pass, projection_, state.d_projected, state.input.out);
}

}  // namespace turnout
