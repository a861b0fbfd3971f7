#pragma once

#include "nn/mixers/attention_core.h"
#include "nn/mixers/mixer.h"
#include "nn/rms_norm.h"
#include "ops/rotary.h"

namespace turnout {

/// Grouped-query attention. One fused GEMM gives [tokens, (heads + 2 · kv_heads) · head_dim], with
/// each token's queries, keys and values side by side. Queries and keys then get QK-norm and RoPE.
class Gqa final : public Mixer {
 public:
  Gqa(const ModuleScope& scope, const GqaSpec& spec);

  void forward(const Pass& pass, SavedState& saved, const Tensor& input) const override;
  void backward_input(const Pass& pass, SavedState& saved, const Tensor& d_out,
                      const Tensor& d_input) const override;
  void backward_weights(const Pass& pass, SavedState& saved) const override;
  std::vector<Shape> cache_shapes(Index positions) const override {
    return core_.cache_shapes(positions);
  }
  double flops(Phase phase, Index seq_len) const override {
    return qkv_.flops() + core_.flops(phase, seq_len);
  }

 private:
  enum Side : std::uint8_t { kQueries, kKeys };
  /// Each list is empty, or is indexed by Side.
  struct QkNorms {
    std::vector<WeightId> head_gains;  // [head_dim], for the kernel that fuses the norm with RoPE.
    std::vector<RmsNorm> row_norms;
  };
  struct State {
    Linear::State qkv;
    Tensor projected;
    std::array<RmsNorm::Saved, 2> normed;
    AttentionCore::State core;
  };

  static QkNorms declare_norms(const ModuleScope& scope, const GqaSpec& spec);
  static Tensor& heads_of(AttentionHeads& heads, Side side) {
    return side == kQueries ? heads.queries : heads.keys;
  }
  /// Views of the fused projection: as [tokens, heads, head_dim] for each of the three, and as
  /// [tokens, heads · head_dim] for one side.
  AttentionHeads split_heads(const Tensor& projected) const;
  Tensor rows_of(const Tensor& projected, Side side) const;
  HeadRotation rotation(const Pass& pass, Side side) const;

  Index heads_, kv_heads_, head_dim_, rope_;
  float epsilon_;
  Linear qkv_;
  QkNorms norms_;
  AttentionCore core_;
};

}  // namespace turnout
