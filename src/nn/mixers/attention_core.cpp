#include "nn/mixers/attention_core.h"
#include "nn/mixers/split_attention.h"
#include "ops/attention_sinks.h"
#include "ops/elementwise.h"
#include "ops/pointwise.h"

namespace turnout {
namespace {

constexpr Pointwise kOutputGate{Pointwise::Function::sigmoid};

// The position that the cache's first row holds, before a pass that starts at `position`. Under a
// sliding window it moves on a chunk at a time, so the cache needs only window + 2 · chunk rows.
Index first_kept(Index position, Index window, Index chunk) {
  return window == 0 ? 0 : std::max<Index>(position + 1 - window, 0) / chunk * chunk;
}

// The rows may overlap, so they go through the workspace.
void move_to_front(const Pass& pass, const Tensor& cache, Index first, Index count) {
  const Arena::Scope scope(pass.context.workspace());
  const Tensor moved =
      pass.context.workspace().allocate("attention.moved", cache.dtype(), cache.shape());
  if (first == 0) return;
  copy_part(pass.context, cache.slice(0, first, count), moved.slice(0, 0, count));
  copy_part(pass.context, moved.slice(0, 0, count), cache.slice(0, 0, count));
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
  const Tensor out = allocate_out(pass);
  if (pass.cache == nullptr) {
    state.attention = attend(pass, heads, pass.batch.documents, out);
  } else {
    for (const CachedSequence& sequence : pass.cache->sequences)
      attend_cached(pass, sequence, heads, out);
  }
  project_out(pass, state, out, gate);
}

Tensor AttentionCore::allocate_out(const Pass& pass) const {
  const AttentionShape& shape = options_.shape;
  return pass.rows(pass.saved, "attention.out", shape.heads * shape.value_dim).by_head(shape.heads);
}

Attention AttentionCore::attend(const Pass& pass, const AttentionHeads& heads,
                                const Documents& documents, const Tensor& out) const {
  const Attention attention{.queries = heads.queries,
                            .keys = heads.keys,
                            .values = heads.values,
                            .documents = documents,
                            .out = out,
                            .log_sum_exp = pass.saved.allocate("attention.log_sum_exp", DType::f32,
                                                               {out.size(1), out.size(0)}),
                            .scale = static_cast<float>(options_.score_scale),
                            .window = options_.sliding_window};
  if (const SequenceSplit* split = pass.batch.split) {
    attention_forward(pass.context, *split, attention);
  } else {
    attention_forward(pass.context, attention);
  }
  if (sinks_) add_sinks(pass.context, attention, pass.parameters.value(*sinks_));
  return attention;
}

void AttentionCore::attend_cached(const Pass& pass, const CachedSequence& sequence,
                                  const AttentionHeads& heads, const Tensor& out) const {
  const Arena::Scope scope(pass.context.workspace());
  const Index window = options_.sliding_window, chunk = pass.cache->size.chunk;
  const Index first = first_kept(sequence.cached, window, chunk);
  const Index end = sequence.cached + sequence.tokens;
  const auto append = [&](const Tensor& fresh, Index number) {
    const Tensor& cache = sequence.tensor(layer_, number);
    copy_part(pass.context, sequence.rows_of(fresh),
              cache.slice(0, sequence.cached - first, sequence.tokens));
    return cache.slice(0, 0, end - first);
  };
  attend(pass.saving_in(pass.context.workspace()),
         {sequence.rows_of(heads.queries), append(heads.keys, 0), append(heads.values, 1)},
         sequence.alone, sequence.rows_of(out));
  if (window == 0) return;
  const Index next = first_kept(end, window, chunk);
  for (const Index number : {0, 1})
    move_to_front(pass, sequence.tensor(layer_, number), next - first, end - next);
}

void AttentionCore::project_out(const Pass& pass, State& state, const Tensor& out,
                                const Tensor& gate) const {
  state.gate = gate;
  const Tensor gated =
      gate ? pass.saved.allocate("attention.gated", out.dtype(), out.shape()) : out;
  if (gate) pointwise_forward(pass.context, kOutputGate, {gate, out}, gated);
  output_.forward(pass, state.output, gated.reshaped({out.size(0), out.size(1) * out.size(2)}),
                  pass.residual, Write::accumulate);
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
  if (const SequenceSplit* split = pass.batch.split) {
    attention_backward(pass.context, *split, attention, d_attended, gradients);
  } else {
    attention_backward(pass.context, attention, d_attended, gradients);
  }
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

std::vector<CachedTensor> AttentionCore::cached(const CacheSize& size) const {
  const AttentionShape& shape = options_.shape;
  const Index window = options_.sliding_window;
  const Index rows =
      window > 0 ? std::min(size.positions, window + 2 * size.chunk) : size.positions;
  return {{{rows, shape.kv_heads, shape.head_dim}}, {{rows, shape.kv_heads, shape.value_dim}}};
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

double AttentionCore::context_bytes(Phase phase, Index ranks, DType precision) const {
  return split_attention_bytes(options_.shape, phase, ranks, precision);
}

}  // namespace turnout
