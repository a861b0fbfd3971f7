// Stored runs and adapters hold hashes of this text, so it must never change for a model that a
// release could load. A new mixer or option appends its own text, only where it is used.

#include <fmt/ranges.h>
#include "hf/config/hf_config.h"

namespace turnout {
namespace {

struct MixerFields {
  AttentionShape shape;
  RopeSpec rope;
  double score_scale;
  Index window;
  bool input_bias, output_bias;
  Index q_rank = 0, kv_rank = 0;
  bool rope_interleaved = false;
};

MixerFields fields_of(const GqaSpec& gqa) {
  return {attention_shape(gqa), gqa.rope,     gqa.score_scale,
          gqa.sliding_window,   gqa.qkv_bias, gqa.output_bias};
}

MixerFields fields_of(const MlaSpec& mla) {
  return {attention_shape(mla), mla.rope,    mla.score_scale,     0, mla.has_bias, mla.has_bias,
          mla.q_rank,           mla.kv_rank, mla.rope_interleaved};
}

MixerFields fields_of_any(const MixerSpec& mixer) {
  return std::visit([](const auto& each) { return fields_of(each); }, mixer);
}

// Empty for a plain Qwen3-MoE, whose stored signatures have none of this.
std::string signature_suffix(const HfConfig& config, const MixerFields& mixer) {
  const RopeSpec& rope = mixer.rope;
  if (config.family->name == "qwen3_moe" && !mixer.input_bias && mixer.window == 0 &&
      rope.frequency_scales.back() == 1 && rope.amplitude == 1) {
    return "";
  }
  std::vector<Index> windows;
  windows.reserve(config.spec.layers.size());
  for (const LayerSpec& layer : config.spec.layers)
    windows.push_back(layer.mixer ? fields_of_any(*layer.mixer).window : 0);
  const ModelSpec::Multipliers& multipliers = config.spec.multipliers;
  // Computed figures are rounded, because another C library could change their last bits.
  return fmt::format(
      " {} {} {:.9g} {} {} {} {:.9g} {:.9g} {} {} {} {} {} {} {}", config.family->name,
      mixer.shape.value_dim, mixer.score_scale, mixer.input_bias, mixer.output_bias, windows,
      fmt::join(rope.frequency_scales, " "), rope.amplitude, mixer.q_rank, mixer.kv_rank,
      mixer.rope_interleaved, multipliers.embedding, multipliers.residual, multipliers.logits,
      (config.router.shape.experts > 0 ? config.family_router.settings : RouterSettings())
          .to_text());
}

}  // namespace

std::string HfConfig::signature() const {
  std::string kinds;
  for (Index layer = 0; layer < spec.layer_count(); ++layer)
    kinds += spec.is_moe(layer) ? 's' : 'd';
  const MixerFields mixer = fields_of_any(spec.first_mixer());
  return fmt::format("{} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {}", spec.vocabulary,
                     spec.hidden, kinds, mixer.shape.heads, mixer.shape.kv_heads,
                     mixer.shape.head_dim, spec.moe.experts, spec.moe.top_k, spec.moe.expert_width,
                     spec.dense_width, spec.padding_token, family_router.normalize,
                     spec.tied_embeddings, mixer.rope.theta, spec.norm_epsilon,
                     spec.initializer_range, aux_loss_coefficient, spec.max_positions, end_tokens) +
         (router.unsupported_by_transformers().empty() ? "" : router.to_json().dump()) +
         signature_suffix(*this, mixer);
}

}  // namespace turnout
