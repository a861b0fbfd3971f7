// Stored runs and adapters hold hashes of this text, so it must never change for a model that a
// release could load. A new mixer or option appends its own text, only where it is used.

#include <fmt/ranges.h>
#include "hf/config/hf_config.h"

namespace turnout {
namespace {

struct MixerFields {
  AttentionShape shape{};
  RopeSpec rope{};
  double score_scale = 0;
  Index window = 0;
  bool input_bias = false, output_bias = false;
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

// Later mixers have no fields here. Each must have an `options_of` instead.
MixerFields fields_of(const auto& /*later*/) { return {}; }

MixerFields fields_of_layer(const LayerSpec& layer) {
  return layer.mixer ? std::visit([](const auto& each) { return fields_of(each); }, *layer.mixer)
                     : MixerFields{};
}

// What the first layer's fields do not say about a layer's mixer.
std::string options_of(const GqaSpec& gqa, bool is_like_first) {
  const bool is_plain = is_like_first && gqa.rope.dim() == gqa.head_dim && gqa.clip == 0 &&
                        !gqa.has_output_gate && !gqa.has_sinks &&
                        gqa.values == GqaSpec::Values::projected;
  if (is_plain) return "";
  return fmt::format(" gqa {} {} {} {:.9g} {} {:.9g} {:.9g} {} {} {} {}", gqa.heads, gqa.kv_heads,
                     gqa.head_dim, gqa.score_scale, gqa.rope.theta,
                     fmt::join(gqa.rope.frequency_scales, " "), gqa.rope.amplitude, gqa.clip,
                     gqa.qkv_bias, static_cast<int>(gqa.qk_norm), static_cast<int>(gqa.values));
}

std::string options_of(const MlaSpec& /*mla*/) { return ""; }

std::string options_of(const RecurrenceShape& shape) {
  return fmt::format(" recurrence {} {} {} {} {}", shape.heads, shape.key_heads, shape.key_dim,
                     shape.value_dim, shape.taps);
}

std::string options_of(const DeltaNetSpec& delta_net) { return options_of(delta_net.shape); }

std::string options_of(const Mamba2Spec& mamba) {
  return fmt::format("{} {} {} {} {}", options_of(mamba.shape), mamba.min_step, mamba.max_step,
                     mamba.convolution_bias, mamba.projection_bias);
}

std::string options_of(const ShortConvSpec& convolution) {
  return fmt::format(" convolution {} {}", convolution.taps, convolution.has_bias);
}

// What a family's name implies needs no text.
std::string later_options(const ModelSpec& spec) {
  const bool starts_with_attention = fields_of_layer(spec.layers.front()).shape.heads > 0;
  std::string text;
  for (Index index = 0; const LayerSpec& layer : spec.layers) {
    const auto describe = [&]<class Spec>(const Spec& each) {
      if constexpr (std::is_same_v<Spec, GqaSpec>)
        return options_of(each, starts_with_attention);
      else
        return options_of(each);
    };
    const std::string own = layer.mixer ? std::visit(describe, *layer.mixer) : " none";
    if (!own.empty()) text += fmt::format(" {}:{}", index, own);
    ++index;
  }
  if (spec.logit_soft_cap > 0) text += fmt::format(" cap {}", spec.logit_soft_cap);
  if (spec.moe.latent_width > 0) text += fmt::format(" latent {}", spec.moe.latent_width);
  return text;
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
    windows.push_back(fields_of_layer(layer).window);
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
  const MixerFields mixer = fields_of_layer(spec.layers.front());
  return fmt::format("{} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {}", spec.vocabulary,
                     spec.hidden, kinds, mixer.shape.heads, mixer.shape.kv_heads,
                     mixer.shape.head_dim, spec.moe.experts, spec.moe.top_k, spec.moe.expert_width,
                     spec.dense_width, spec.padding_token, family_router.normalize,
                     spec.tied_embeddings, mixer.rope.theta, spec.norm_epsilon,
                     spec.initializer_range, aux_loss_coefficient, spec.max_positions, end_tokens) +
         (router.unsupported_by_transformers().empty() ? "" : router.to_json().dump()) +
         signature_suffix(*this, mixer) + later_options(spec);
}

}  // namespace turnout
