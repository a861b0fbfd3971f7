#pragma once

#include <cstdint>
#include <variant>
#include "nn/rope.h"

// A mixer is the part of a block that moves information between positions. To add one, give it a
// spec here and a class beside gqa.h, and build it in `make_mixer`.

namespace turnout {

/// Grouped-query attention (GQA). It is multi-head attention if `kv_heads` equals `heads`.
struct GqaSpec {
  /// The RMSNorm of queries and keys, before RoPE: over each head, or over a token's whole row.
  enum class QkNorm : std::uint8_t { none, each_head, all_heads };

  Index heads = 0, kv_heads = 0, head_dim = 0;
  double score_scale = 0;
  RopeSpec rope{};
  Index sliding_window = 0;  // 0 for full attention.
  bool qkv_bias = false, output_bias = false;
  QkNorm qk_norm = QkNorm::none;
  double norm_epsilon = 0;

  bool operator==(const GqaSpec&) const = default;
};

/// DeepSeek's multi-head latent attention (MLA).
struct MlaSpec {
  Index heads = 0;
  Index q_rank = 0;  // 0 if queries are projected in one step.
  Index kv_rank = 0;
  Index nope_dim = 0;  // A head's elements that RoPE leaves alone. The rotated ones follow them.
  Index value_dim = 0;
  double score_scale = 0;
  RopeSpec rope{};
  bool rope_interleaved = false;  // RoPE pairs neighbours, and not the two halves.
  bool has_bias = false;          // On the down-projections and the output projection.

  Index head_dim() const { return nope_dim + rope.dim(); }
  bool operator==(const MlaSpec&) const = default;
};

using MixerSpec = std::variant<GqaSpec, MlaSpec>;

/// The sizes that the attention kernel sees.
struct AttentionShape {
  Index heads = 0, kv_heads = 0, head_dim = 0, value_dim = 0, rope_dim = 0;
};

inline AttentionShape attention_shape(const GqaSpec& spec) {
  return {spec.heads, spec.kv_heads, spec.head_dim, spec.head_dim, spec.rope.dim()};
}

inline AttentionShape attention_shape(const MlaSpec& spec) {
  return {spec.heads, spec.heads, spec.head_dim(), spec.value_dim, spec.rope.dim()};
}

inline AttentionShape attention_shape(const MixerSpec& spec) {
  return std::visit([](const auto& each) { return attention_shape(each); }, spec);
}

}  // namespace turnout
