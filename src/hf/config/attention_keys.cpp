#include "hf/config/attention_keys.h"

#include <fmt/format.h>

#include <cmath>

#include "hf/config/hf_config.h"

namespace turnout {
namespace {

std::vector<Index> read_windows(ConfigReader& keys, const Family& family, Index layers) {
  const bool has_switch = keys.knows("use_sliding_window");
  if (!has_switch) keys.only("use_sliding_window", false);
  const bool is_on =
      (has_switch ? keys.flag("use_sliding_window") : keys.knows("sliding_window")) &&
      !keys.is_none("sliding_window");
  const Index window = is_on ? keys.count("sliding_window", 1, kMostPositions) : 0;
  const auto type_of = [](bool slides) { return slides ? "sliding_attention" : "full_attention"; };
  if (family.windows == Family::Windows::every_layer) {
    keys.only("layer_types", std::vector<std::string>(layers, type_of(is_on)));
    std::vector<Index> alike(layers, window);
    return alike;
  }
  const Index edge = keys.count("max_window_layers", 0);
  Json usual = Json::array();
  for (Index layer = 0; layer < layers; ++layer) {
    usual.push_back(type_of(is_on && (family.windows == Family::Windows::late_layers
                                          ? layer >= edge
                                          : layer < edge && layer % 2 == 0)));
  }
  keys.set_default("layer_types", usual);
  const Json types = keys.take("layer_types");
  keys.check(types.is_array() && std::ssize(types) == layers, "layer_types",
             "it must have an entry for each layer");
  std::vector<Index> windows;
  for (const Json& type : types) {
    keys.check(type == type_of(false) || type == type_of(is_on), "layer_types",
               "each must be full_attention, or with use_sliding_window, sliding_attention");
    windows.push_back(type == type_of(true) ? window : 0);
  }
  return windows;
}

// Each returns how many elements of a head turn.
Index read_latent_heads(ConfigReader& keys, AttentionConfig& attention) {
  keys.check(attention.kv_heads == attention.heads, "num_key_value_heads",
             "under latent attention it must equal num_attention_heads");
  attention.latent = {
      keys.is_none("q_lora_rank") ? 0 : keys.count("q_lora_rank", 1, kLargestHidden),
      keys.count("kv_lora_rank", 1, kLargestHidden),
      !keys.is_none("rope_interleave") && keys.flag("rope_interleave")};
  const Index turning = keys.count("qk_rope_head_dim", 2, kWidestHead);
  keys.check(turning % 2 == 0, "qk_rope_head_dim", "it must be even");
  attention.head_dim = keys.count("qk_nope_head_dim", 1, kWidestHead) + turning;
  attention.value_dim = keys.count("v_head_dim", 1, kWidestHead);
  keys.only("head_dim", turning);
  keys.only("qk_head_dim", attention.head_dim);
  return turning;
}

Index read_plain_heads(ConfigReader& keys, Index hidden, AttentionConfig& attention) {
  if (!keys.knows("head_dim")) keys.set_default("head_dim", hidden / attention.heads);
  attention.head_dim = attention.value_dim = keys.count("head_dim", 2, kWidestHead);
  keys.check(attention.head_dim % 2 == 0, "head_dim", "it must be even");
  keys.only("rope_interleaved", false);
  return attention.head_dim;
}

}  // namespace

AttentionConfig AttentionConfig::read(ConfigReader& keys, const ModelConfig& model) {
  const Family& family = *model.family;
  AttentionConfig attention;
  attention.head_norm = family.head_norm;
  attention.heads = keys.count("num_attention_heads", 1, kMostHeads);
  if (keys.is_none("num_key_value_heads")) keys.pin("num_key_value_heads", attention.heads);
  attention.kv_heads = keys.count("num_key_value_heads");
  keys.check(attention.heads % attention.kv_heads == 0, "num_key_value_heads",
             fmt::format("it must divide num_attention_heads, which is {}", attention.heads));
  const Index turning = keys.knows("kv_lora_rank")
                            ? read_latent_heads(keys, attention)
                            : read_plain_heads(keys, model.hidden, attention);
  attention.rope = Rope::read(keys, turning, model.max_positions);
  attention.score_scale = keys.knows("attention_multiplier")
                              ? keys.number("attention_multiplier")
                              : (attention.latent ? attention.rope.latent_score_scale : 1) /
                                    std::sqrt(attention.head_dim);
  attention.windows = read_windows(keys, family, model.layers);

  attention.output_bias = keys.knows("attention_bias") && keys.flag("attention_bias");
  attention.input_bias = keys.knows("qkv_bias") ? keys.flag("qkv_bias")
                                                : attention.output_bias || family.name == "qwen2";
  if (!keys.knows("attention_bias")) keys.only("attention_bias", false);
  keys.only("qkv_bias", attention.input_bias);
  keys.only("use_qk_norm", family.head_norm != Family::HeadNorm::none);
  keys.only("is_causal", true);
  for (const char* key :
       {"add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder", "use_mrope"})
    keys.only(key, false);
  const Json dropout = keys.take("attention_dropout");
  keys.check(dropout.is_null() || dropout == 0, "attention_dropout",
             "that is not implemented, so set it to 0, which the same weights work with");
  keys.only("clip_qkv", nullptr);
  return attention;
}

}  // namespace turnout
