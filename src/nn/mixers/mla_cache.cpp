// MLA while generating. A prompt's tokens expand the cached latents again, one layer at a time.
// Decoding would spend far longer on that than on all else, so it absorbs kv_b_proj's two halves
// into the query and the output, and attends to the latents as one shared head:
//   score = <q_nope · W_k, latent> + <q_rope, k_rope>;  out = (Σ p · latent) · W_vᵀ

#include "nn/mixers/mla.h"
#include "ops/elementwise.h"
#include "ops/gemm.h"

namespace turnout {
namespace {

Tensor with_first_axes_swapped(const Tensor& tensor) {
  return Tensor::strided(
      tensor.data(), tensor.dtype(), std::array{tensor.size(1), tensor.size(0), tensor.size(2)},
      std::array{tensor.stride(1), tensor.stride(0), tensor.stride(2)}, tensor.device());
}

// out [tokens, heads, n] = input [tokens, heads, k] · weights [heads, n, k]ᵀ, as a grouped GEMM
// with a group for each head.
void multiply_each_head(Context& context, const Tensor& input, const Tensor& weights,
                        const Tensor& out) {
  Arena& workspace = context.workspace();
  const Arena::Scope scope(workspace);
  const Index tokens = input.size(0), heads = input.size(1), k = input.size(2), n = out.size(2);
  const Tensor offsets = workspace.allocate("mla.offsets", DType::i64, {heads + 1});
  std::vector<Index> starts(heads + 1);
  for (Index head = 0; head <= heads; ++head) starts[head] = head * tokens;
  if (!context.is_dry_run())
    context.backend().upload({starts.data(), DType::i64, offsets.shape()}, offsets);
  const Tensor rows = workspace.allocate("mla.rows", input.dtype(), {heads, tokens, k});
  const Tensor results = workspace.allocate("mla.results", out.dtype(), {heads, tokens, n});
  copy_part(context, input, with_first_axes_swapped(rows));
  grouped_forward(context, rows.reshaped({heads * tokens, k}), weights, offsets,
                  results.reshaped({heads * tokens, n}));
  copy_part(context, with_first_axes_swapped(results), out);
}

}  // namespace

std::vector<CachedTensor> Mla::cached(const CacheSize& size) const {
  return {{.shape = {size.positions, kv_rank_ + rope_dim_}},
          {.shape = {kv_rank_, kv_up_.output_width()}, .is_shared = true}};
}

// kv_b_proj of the identity is its transpose, with any adapter added and any codes dequantised.
void Mla::fill_up_projection(const Pass& pass, const Tensor& matrix) const {
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  const Tensor ones = workspace.allocate("mla.ones", pass.precision, {kv_rank_, 1});
  // With one more column, the diagonal is the first column.
  const Tensor skewed =
      workspace.allocate("mla.identity", pass.precision, {kv_rank_, kv_rank_ + 1});
  fill(pass.context, ones, 1);
  fill(pass.context, skewed, 0);
  copy_part(pass.context, ones, skewed.slice(1, 0, 1));
  Linear::State state;
  kv_up_.forward(pass.saving_in(workspace), state,
                 skewed.flattened().slice(0, 0, kv_rank_ * kv_rank_).reshaped({kv_rank_, kv_rank_}),
                 matrix);
}

void Mla::attend_cached(const Pass& pass, const Tensor& queries, const Tensor& compressed,
                        const Tensor& out) const {
  const std::vector<CachedSequence>& sequences = pass.cache->sequences;
  if (pass.cache->is_new) fill_up_projection(pass, sequences[0].tensor(layer_, kUpProjection));
  for (const CachedSequence& sequence : sequences) {
    copy_part(pass.context, sequence.rows_of(compressed),
              sequence.tensor(layer_, kCompressed).slice(0, sequence.cached, sequence.tokens));
  }
  if (pass.context.is_decoding()) return attend_absorbed(pass, queries, out);
  const Pass briefly = pass.saving_in(pass.context.workspace());
  for (const CachedSequence& sequence : sequences) {
    const Arena::Scope scope(pass.context.workspace());
    const Tensor all =
        sequence.tensor(layer_, kCompressed).slice(0, 0, sequence.cached + sequence.tokens);
    Linear::State state;
    core_.attend(briefly, expand(briefly, state, sequence.rows_of(queries), all), sequence.alone,
                 sequence.rows_of(out));
  }
}

void Mla::attend_absorbed(const Pass& pass, const Tensor& queries, const Tensor& out) const {
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  // [heads, kv_rank, nope_dim + value_dim]
  const Tensor up = with_first_axes_swapped(
      pass.cache->sequences[0].tensor(layer_, kUpProjection).by_head(heads_));
  const Tensor absorbed = workspace.allocate("mla.absorbed", pass.precision,
                                             queries.shape().with(2, kv_rank_ + rope_dim_));
  const Tensor mixed =
      workspace.allocate("mla.mixed", pass.precision, queries.shape().with(2, kv_rank_));
  multiply_each_head(pass.context, queries.slice(2, 0, nope_dim_), up.slice(2, 0, nope_dim_),
                     absorbed.slice(2, 0, kv_rank_));
  copy_part(pass.context, queries.slice(2, nope_dim_, rope_dim_),
            absorbed.slice(2, kv_rank_, rope_dim_));
  for (const CachedSequence& sequence : pass.cache->sequences) {
    const Arena::Scope each(workspace);
    const Tensor keys = sequence.tensor(layer_, kCompressed)
                            .slice(0, 0, sequence.cached + sequence.tokens)
                            .by_head(1);
    core_.attend(pass.saving_in(workspace),
                 {sequence.rows_of(absorbed), keys, keys.slice(2, 0, kv_rank_)}, sequence.alone,
                 sequence.rows_of(mixed));
  }
  multiply_each_head(pass.context, mixed, up.slice(2, nope_dim_, value_dim_).transposed(), out);
}

}  // namespace turnout
