#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include "nn/rope.h"

// A mixer is the part of a block that moves information between positions. To add one, give it a
// spec here and a class beside gqa.h, and list it in MixerSpec. The compiler then names the places
// that lack it: mixer.cpp, hf/config/signature.cpp and planner/kernel_use.cpp.

namespace turnout {

class DeltaNet;
class Gqa;
class Mamba2;
class Mla;
class ShortConv;

/// Grouped-query attention (GQA). It is multi-head attention if `kv_heads` equals `heads`.
struct GqaSpec {
  using Mixer = Gqa;
  /// The RMSNorm of queries and keys, before RoPE: over each head, or over a token's whole row.
  enum class QkNorm : std::uint8_t { none, each_head, all_heads };
  /// Gemma 4 norms each head's values with no gain, and may have no `v_proj`.
  enum class Values : std::uint8_t { projected, normed, normed_keys };

  Index heads = 0, kv_heads = 0, head_dim = 0;
  double score_scale = 0;
  RopeSpec rope{};           // It rotates the start of each head: all of it, a part, or nothing.
  Index sliding_window = 0;  // 0 for full attention.
  bool qkv_bias = false, output_bias = false;
  QkNorm qk_norm = QkNorm::none;
  double norm_epsilon = 0;
  bool has_zero_centered_norms = false;
  Values values = Values::projected;
  double clip = 0;  // If not 0, queries, keys and values are clamped to ±clip before RoPE.
  /// `q_proj` gives each head its query and then a gate, whose sigmoid multiplies the head's
  /// output.
  bool has_output_gate = false;
  bool has_sinks = false;
  std::string output_name = "o_proj", norm_suffix = "norm";  // As in `q_norm`.

  bool operator==(const GqaSpec&) const = default;
};

/// DeepSeek's multi-head latent attention (MLA).
struct MlaSpec {
  using Mixer = Mla;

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

/// The sizes that the convolution's and the recurrence's kernels see. Mamba-2's groups are key
/// heads, and its state size is `key_dim`.
struct RecurrenceShape {
  Index heads = 0, key_heads = 0, key_dim = 0, value_dim = 0, taps = 0;
  bool has_delta_rule = false;

  Index key_width() const { return key_heads * key_dim; }
  Index value_width() const { return heads * value_dim; }
  Index channels() const { return 2 * key_width() + value_width(); }
  bool operator==(const RecurrenceShape&) const = default;
};

/// Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5.
struct DeltaNetSpec {
  using Mixer = DeltaNet;

  RecurrenceShape shape{};
  double norm_epsilon = 0;
  bool packs_by_key_head = false;  // Qwen3-Next has two input projections, and Qwen3.5 four.

  bool operator==(const DeltaNetSpec&) const = default;
};

struct Mamba2Spec {
  using Mixer = Mamba2;

  RecurrenceShape shape{};
  double norm_epsilon = 0;
  Index norm_groups = 1;
  double min_step = 0, max_step = INFINITY;
  bool convolution_bias = true, projection_bias = false;
  bool adapts_output = true;  // PEFT refuses an adapter on `out_proj` in some families.

  bool operator==(const Mamba2Spec&) const = default;
};

/// LFM2's gated short convolution.
struct ShortConvSpec {
  using Mixer = ShortConv;

  Index taps = 0;
  bool has_bias = false;

  bool operator==(const ShortConvSpec&) const = default;
};

using MixerSpec = std::variant<GqaSpec, MlaSpec, DeltaNetSpec, Mamba2Spec, ShortConvSpec>;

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

}  // namespace turnout
