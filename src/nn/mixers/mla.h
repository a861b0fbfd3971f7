#pragma once

#include "nn/mixers/attention_core.h"
#include "nn/mixers/mixer.h"
#include "nn/rms_norm.h"
#include "ops/rotary.h"

namespace turnout {

/// Multi-head latent attention. Keys and values come from one low-rank latent. Only the last
/// rope_dim elements of a query or a key are rotated, and all heads share that part of the key.
///   q_b_proj(norm(q_a_proj(x)))  ->  q [tokens, heads, nope_dim + rope_dim]
///   kv_a_proj_with_mqa(x)        ->  latent [tokens, kv_rank], k_rope [tokens, 1, rope_dim]
///   kv_b_proj(norm(latent))      ->  k_nope [tokens, heads, nope_dim],
///                                    v [tokens, heads, value_dim]
/// The KV cache holds only the normed latent and k_rope. mla_cache.cpp attends to those.
class Mla final : public Mixer {
 public:
  Mla(const ModuleScope& scope, const MlaSpec& spec);

  void forward(const Pass& pass, SavedState& saved, const Tensor& input) const override;
  void backward_input(const Pass& pass, SavedState& saved, const Tensor& d_out,
                      const Tensor& d_input) const override;
  void backward_weights(const Pass& pass, SavedState& saved) const override;
  std::vector<CachedTensor> cached(const CacheSize& size) const override;
  double flops(Phase phase, Index seq_len) const override;
  double context_bytes(Phase phase, Index ranks, DType precision) const override {
    return core_.context_bytes(phase, ranks, precision);
  }

 private:
  struct DownProjection {
    Linear linear;
    RmsNorm norm;  // Over the latent, which is the start of the linear's output.
  };
  struct State {
    Linear::State q_down, q_up, kv_down, kv_up;
    RmsNorm::Saved q_latent, kv_latent;
    AttentionCore::State core;
  };

  /// k_rope [tokens, 1, rope_dim], within `compressed` [tokens, kv_rank + rope_dim].
  Tensor k_rope_in(const Tensor& compressed) const;
  void rotate(const Pass& pass, RopeDirection direction, const Tensor& queries,
              const Tensor& compressed) const;
  /// The keys and values of rotated, normed `compressed`, among the pass's saved activations.
  AttentionHeads expand(const Pass& pass, Linear::State& state, const Tensor& queries,
                        const Tensor& compressed) const;

  enum Cached : std::uint8_t { kCompressed, kUpProjection };
  /// Appends `compressed` to the cache, and fills `out` [tokens, heads, value_dim].
  void attend_cached(const Pass& pass, const Tensor& queries, const Tensor& compressed,
                     const Tensor& out) const;
  void fill_up_projection(const Pass& pass, const Tensor& matrix) const;
  void attend_absorbed(const Pass& pass, const Tensor& queries, const Tensor& out) const;

  Index layer_, heads_, q_rank_, kv_rank_, nope_dim_, rope_dim_, value_dim_, rope_;
  Pairing pairing_;
  std::optional<DownProjection> q_down_;
  Linear q_up_;
  DownProjection kv_down_;
  Linear kv_up_;
  AttentionCore core_;
};

}  // namespace turnout
