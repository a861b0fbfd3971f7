#include <fmt/format.h>
#include <fmt/ranges.h>
#include <cmath>
#include "hf/config/family_keys.h"
#include "hf/config/rope_keys.h"

namespace turnout {
namespace {

const char* layer_type_of(bool slides) { return slides ? kSlidingAttention : kFullAttention; }

// Returns the numbers of query heads and of key-value heads.
std::pair<Index, Index> read_head_counts(ConfigReader& keys) {
  const Index heads = keys.count("num_attention_heads", 1, kMostHeads);
  if (keys.is_none("num_key_value_heads")) keys.set("num_key_value_heads", heads);
  const Index kv_heads = keys.count("num_key_value_heads");
  keys.check(heads % kv_heads == 0, "num_key_value_heads",
             fmt::format("it must divide num_attention_heads, which is {}", heads));
  return {heads, kv_heads};
}

// Other families' keys may stand in a config, as long as they describe the same attention.
void require_plain_attention(ConfigReader& keys, bool qkv_bias, bool output_bias, bool qk_norm) {
  keys.require_unless_read("attention_bias", output_bias);
  keys.require_value("qkv_bias", qkv_bias);
  keys.require_value("use_qk_norm", qk_norm);
  keys.require_value("is_causal", true);
  for (const char* key :
       {"add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder", "use_mrope"})
    keys.require_value(key, false);
  const Json dropout = keys.take("attention_dropout");
  keys.check(dropout.is_null() || dropout == 0, "attention_dropout",
             "that is not implemented, so set it to 0, which the same weights work with");
  keys.require_unless_read("clip_qkv", nullptr);
}

}  // namespace

GqaSpec read_gqa(ConfigReader& keys, const ModelSpec& model, GqaSpec traits, RopeUse rope) {
  GqaSpec gqa = std::move(traits);
  std::tie(gqa.heads, gqa.kv_heads) = read_head_counts(keys);
  if (!keys.has_default("head_dim")) keys.set_default("head_dim", model.hidden / gqa.heads);
  gqa.head_dim = keys.count("head_dim", 2, kWidestHead);
  keys.check(gqa.head_dim % 2 == 0, "head_dim", "it must be even");
  keys.require_value("rope_interleaved", false);
  gqa.rope = read_rope(keys, gqa.head_dim, model.max_positions, rope).rope;
  gqa.score_scale = 1 / std::sqrt(gqa.head_dim);
  gqa.norm_epsilon = model.norm_epsilon;
  require_plain_attention(keys, gqa.qkv_bias, gqa.output_bias,
                          gqa.qk_norm != GqaSpec::QkNorm::none);
  return gqa;
}

GqaSpec read_granite_attention(ConfigReader& keys, ModelSpec& model, RopeUse rope) {
  model.multipliers = {.embedding = keys.number("embedding_multiplier"),
                       .residual = keys.number("residual_multiplier"),
                       .logits = 1 / keys.number("logits_scaling")};
  const bool bias = keys.flag("attention_bias");
  GqaSpec gqa = read_gqa(keys, model, {.qkv_bias = bias, .output_bias = bias}, rope);
  gqa.score_scale = keys.number("attention_multiplier");
  return gqa;
}

MlaSpec read_mla(ConfigReader& keys, const ModelSpec& model) {
  const auto [heads, kv_heads] = read_head_counts(keys);
  keys.check(kv_heads == heads, "num_key_value_heads",
             "under latent attention it must equal num_attention_heads");
  MlaSpec mla{.heads = heads};
  if (!keys.is_none("q_lora_rank")) mla.q_rank = keys.count("q_lora_rank", 1, kLargestHidden);
  mla.kv_rank = keys.count("kv_lora_rank", 1, kLargestHidden);
  mla.rope_interleaved = !keys.is_none("rope_interleave") && keys.flag("rope_interleave");
  const Index rope_dim = keys.count("qk_rope_head_dim", 2, kWidestHead);
  keys.check(rope_dim % 2 == 0, "qk_rope_head_dim", "it must be even");
  mla.nope_dim = keys.count("qk_nope_head_dim", 1, kWidestHead);
  mla.value_dim = keys.count("v_head_dim", 1, kWidestHead);
  keys.require_value("head_dim", rope_dim);
  keys.require_value("qk_head_dim", mla.nope_dim + rope_dim);
  const RopeKeys read = read_rope(keys, rope_dim, model.max_positions);
  mla.rope = read.rope;
  mla.score_scale = read.mla_score_scale / std::sqrt(mla.head_dim());
  mla.has_bias = keys.flag("attention_bias");
  require_plain_attention(keys, mla.has_bias, mla.has_bias, false);
  return mla;
}

Index read_window(ConfigReader& keys) {
  return keys.is_none("sliding_window") ? 0 : keys.count("sliding_window", 1, kMostPositions);
}

Index read_switched_window(ConfigReader& keys) {
  return keys.flag("use_sliding_window") ? read_window(keys) : 0;
}

std::vector<std::string> read_layer_types(ConfigReader& keys, const ModelSpec& model,
                                          const std::vector<const char*>& allowed,
                                          FunctionRef<const char*(Index)> by_default,
                                          const char* key) {
  const Json given = keys.take(key);
  keys.check(given.is_null() || (given.is_array() && given.size() == model.layers.size()), key,
             "it must have an entry for each layer");
  std::vector<std::string> types;
  for (Index layer = 0; layer < model.layer_count(); ++layer) {
    Json type = given.is_null() ? Json(by_default(layer)) : given[layer];
    if (type == "attention") type = kFullAttention;
    if (type == "mamba") type = kLinearAttention;
    keys.check(std::ranges::any_of(allowed, [&](const char* each) { return type == each; }), key,
               fmt::format("each layer must be {}", fmt::join(allowed, " or ")));
    types.push_back(type);
  }
  return types;
}

void set_mixers(ConfigReader& keys, ModelSpec& model, const MixerSpec& mixer) {
  const auto* gqa = std::get_if<GqaSpec>(&mixer);
  const char* type = layer_type_of(gqa != nullptr && gqa->sliding_window > 0);
  keys.require_value("layer_types", std::vector<std::string>(model.layers.size(), type));
  for (LayerSpec& layer : model.layers) layer.mixer = mixer;
}

void set_mixers_by_layer_type(ConfigReader& keys, ModelSpec& model, const GqaSpec& gqa,
                              FunctionRef<bool(Index)> slides) {
  const bool has_window = gqa.sliding_window > 0;
  std::vector allowed{kFullAttention};
  if (has_window) allowed.push_back(kSlidingAttention);
  const auto types = read_layer_types(keys, model, allowed, [&](Index layer) {
    return layer_type_of(has_window && slides(layer));
  });
  for (Index index = 0; LayerSpec& layer : model.layers) {
    GqaSpec own = gqa;
    if (types[index++] == kFullAttention) own.sliding_window = 0;
    layer.mixer = own;
  }
}

void set_hybrid_mixers(ModelSpec& model, const std::vector<std::string>& types, const GqaSpec& gqa,
                       const MixerSpec& other, const char* other_name) {
  for (Index index = 0; LayerSpec& layer : model.layers) {
    const bool attends = types[index++] == kFullAttention;
    layer.mixer = attends ? MixerSpec(gqa) : other;
    if (!attends) layer.mixer_name = other_name;
  }
}

}  // namespace turnout
