#pragma once

#include <optional>
#include "nn/mixers/attention_core.h"
#include "nn/mixers/mixer.h"
#include "nn/rms_norm.h"
#include "ops/pointwise.h"
#include "ops/rotary.h"

namespace turnout {

/// Grouped-query attention. One fused GEMM gives each token's queries, keys and values side by
/// side. Queries and keys then get QK-norm and RoPE.
class Gqa final : public Mixer {
 public:
  Gqa(const ModuleScope& scope, const GqaSpec& spec);

  void forward(const Pass& pass, SavedState& saved, const Tensor& input) const override;
  void backward_input(const Pass& pass, SavedState& saved, const Tensor& d_out,
                      const Tensor& d_input) const override;
  void backward_weights(const Pass& pass, SavedState& saved) const override;
  std::vector<CachedTensor> cached(const CacheSize& size) const override {
    return core_.cached(size);
  }
  double flops(Phase phase, Index seq_len) const override {
    return qkv_.flops() + core_.flops(phase, seq_len);
  }
  double context_bytes(Phase phase, Index ranks, DType precision) const override {
    return core_.context_bytes(phase, ranks, precision);
  }

 private:
  enum Side : std::uint8_t { kQueries, kKeys };
  /// Each list is empty, or is indexed by Side.
  struct Norms {
    std::vector<WeightId> fused_gains;  // [head_dim], for the kernel that fuses the norm with RoPE.
    std::vector<RmsNorm> heads, rows;
    std::optional<RmsNorm> values;
  };
  struct State {
    Linear::State qkv;
    Tensor projected, clipped;
    std::array<RmsNorm::Saved, 2> normed;
    RmsNorm::Saved values;
    AttentionCore::State core;
  };

  Norms declare_norms(const ModuleScope& scope) const;
  /// Views of the fused projection: one side's columns, [tokens, heads, head_dim] for each of the
  /// three, and the same for any output gate.
  Tensor rows_of(const Tensor& projected, Side side) const;
  AttentionHeads split_heads(const Tensor& projected) const;
  Tensor gate_in(const Tensor& projected) const;

  Pointwise clipping() const {
    return {Pointwise::Function::clamp, static_cast<float>(spec_.clip)};
  }
  HeadRotation rotation(const Pass& pass, Side side) const;
  void rotate_part(const Pass& pass, Side side, RopeDirection direction, const Tensor& heads) const;
  Tensor norm_and_rotate(const Pass& pass, State& state, Side side, const Tensor& raw) const;
  /// In place.
  void norm_and_rotate_backward(const Pass& pass, const State& state, Side side, const Tensor& raw,
                                const Tensor& d_heads) const;

  GqaSpec spec_;
  Index rope_;  // -1 for none.
  bool is_rope_fused_;
  Linear qkv_;
  Norms norms_;
  AttentionCore core_;
};

}  // namespace turnout
