#include "nn/mixers/attention_core.h"
#include "ops/attention_sinks.h"
#include "ops/elementwise.h"
#include "ops/pointwise.h"

namespace turnout {
namespace {

constexpr Pointwise kOutputGate{Pointwise::Function::sigmoid};

// Returns all that the cache then holds.
Tensor append_to_cache(const Pass& pass, const Tensor& fresh, const Tensor& cache) {
  const Index cached = pass.cache->length;
  copy_part(pass.context, fresh, cache.slice(0, cached, fresh.size(0)));
  return cache.slice(0, 0, cached + fresh.size(0));
}

}  // namespace

AttentionCore::AttentionCore(const ModuleScope& scope, const Options& options)
    : layer_(scope.node.layer),
      options_(options),
      output_(scope, {{{options.output_name, scope.hidden}},
                      options.shape.heads * options.shape.value_dim,
                      options.output_bias}) {
  if (!options.has_sinks) return;
  sinks_ = scope.declare(
      ParameterSpec::vector("sinks", options.shape.heads, Role::scale, Initializer::zeros));
}

void AttentionCore::forward(const Pass& pass, State& state, const AttentionHeads& heads,
                            const Tensor& gate) const {
  const AttentionShape& shape = options_.shape;
  const Index tokens = pass.batch.size();
  const Tensor out = pass.rows(pass.saved, "attention.out", shape.heads * shape.value_dim);
  Attention& attention =
      state.attention = {.queries = heads.queries,
                         .keys = heads.keys,
                         .values = heads.values,
                         .documents = pass.batch.documents,
                         .out = out.reshaped({tokens, shape.heads, shape.value_dim}),
                         .log_sum_exp = pass.saved.allocate("attention.log_sum_exp", DType::f32,
                                                            {shape.heads, tokens}),
                         .scale = static_cast<float>(options_.score_scale),
                         .window = options_.sliding_window};
  if (pass.cache != nullptr) {
    attention.keys = append_to_cache(pass, heads.keys, pass.cache->layers[layer_][0]);
    attention.values = append_to_cache(pass, heads.values, pass.cache->layers[layer_][1]);
  }
  attention_forward(pass.context, attention);
  if (sinks_) add_sinks(pass.context, attention, pass.parameters.value(*sinks_));
  state.gate = gate;
  const Tensor gated = gate ? pass.rows(pass.saved, "attention.gated", out.size(1)) : out;
  if (gate)
    pointwise_forward(pass.context, kOutputGate, {gate, attention.out}, gated.by_head(shape.heads));
  output_.forward(pass, state.output, gated, pass.residual, Write::accumulate);
}

Tensor AttentionCore::backward_output(const Pass& pass, State& state, const Tensor& d_out) const {
  const Tensor d_attended =
      pass.rows(pass.context.workspace(), "attention.d_out", state.output.input.size(1));
  output_.backward_input(pass, state.output, d_out, d_attended);
  return d_attended.reshaped(state.attention.out.shape());
}

void AttentionCore::backward_heads(const Pass& pass, const State& state, const Tensor& d_attended,
                                   const AttentionHeads& gradients, const Tensor& d_gate) const {
  const Attention& attention = state.attention;
  if (d_gate)
    pointwise_backward(pass.context, kOutputGate, {state.gate, attention.out}, d_attended,
                       {d_gate, d_attended});
  attention_backward(pass.context, attention, d_attended, gradients);
  if (!sinks_ || !pass.parameters.weight(*sinks_).is_trained()) return;
  const Arena::Scope scope(pass.context.workspace());
  const Tensor terms = pass.context.workspace().allocate("attention.d_sinks", DType::f32,
                                                         {d_attended.size(0), d_attended.size(1)});
  sink_gradient_terms(pass.context, attention, pass.parameters.value(*sinks_), d_attended, terms);
  sum_into_gradient(pass, terms, *sinks_);
}

void AttentionCore::backward_weights(const Pass& pass, const State& state) const {
  output_.backward_weights(pass, state.output);
}

std::vector<CachedTensor> AttentionCore::cached(Index positions) const {
  const AttentionShape& shape = options_.shape;
  return {{{positions, shape.kv_heads, shape.head_dim}},
          {{positions, shape.kv_heads, shape.value_dim}}};
}

// A causal query meets seq_len / 2 keys on average, or w · (1 - w / (2 · seq_len)) within a window
// of w. The forward pass has two GEMMs over those keys, and the backward pass five.
double AttentionCore::flops(Phase phase, Index seq_len) const {
  if (phase == Phase::backward_weights) return output_.flops();
  const AttentionShape& shape = options_.shape;
  const Index window = options_.sliding_window;
  const Index twice_keys =
      window > 0 && window < seq_len ? window * (2 * seq_len - window) / seq_len : seq_len;
  const double gemm =
      static_cast<double>(twice_keys * shape.heads * (shape.head_dim + shape.value_dim)) / 2;
  return output_.flops() + (phase == Phase::backward_input ? 5 : 2) * gemm;
}

}  // namespace turnout
