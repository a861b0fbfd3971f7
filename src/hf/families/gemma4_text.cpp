// Gemma 4: wider heads in the full-attention layers, norms after each branch, a dense MLP beside
// the experts, and capped logits.

#include <fmt/format.h>
#include <cmath>
#include "hf/config/family_keys.h"
#include "hf/config/rope_keys.h"
#include "model/limits.h"

namespace turnout::families {
namespace {

void read_gemma_heads(ConfigReader& keys, const char* width, const char* kv_heads, GqaSpec& gqa) {
  if (!keys.is_none(width)) gqa.head_dim = keys.count(width, 2, kWidestHead);
  if (!keys.is_none(kv_heads)) gqa.kv_heads = keys.count(kv_heads);
  keys.check(gqa.head_dim % 2 == 0, width, "it must be even");
  keys.check(gqa.heads % gqa.kv_heads == 0, kv_heads, "it must divide num_attention_heads");
}

// The published configs give the full-attention layers' sizes once. transformers saves them for
// each layer, under its number with leading zeros.
void read_gemma_layer_sizes(ConfigReader& keys, ModelSpec& model) {
  std::optional<ConfigReader> by_layer = keys.nested("per_layer_config", Json::object());
  const std::size_t digits = std::to_string(model.layer_count() - 1).size();
  for (Index index = 0; LayerSpec& layer : model.layers) {
    auto& gqa = std::get<GqaSpec>(layer.mixer.value());
    if (!by_layer && gqa.sliding_window == 0) {
      const bool has_own_heads = gqa.values == GqaSpec::Values::normed_keys;
      read_gemma_heads(keys, "global_head_dim",
                       has_own_heads ? "num_global_key_value_heads" : "num_key_value_heads", gqa);
    }
    for (std::size_t padded = 1; by_layer && padded <= digits; ++padded) {
      auto own = by_layer->nested(fmt::format("{:0{}}", index, padded).c_str(), Json::object());
      if (!own) continue;
      read_gemma_heads(*own, "head_dim", "num_key_value_heads", gqa);
      own->refuse_leftovers();
    }
    ++index;
  }
  keys.ignore({"global_head_dim", "num_global_key_value_heads"});
  if (by_layer) by_layer->refuse_leftovers();
}

void read_gemma_attention(ConfigReader& keys, ModelSpec& model) {
  const Json bidirectional = keys.take("use_bidirectional_attention");
  keys.check(bidirectional.is_null() || bidirectional == "vision", "use_bidirectional_attention",
             "only causal attention over text is implemented");
  const bool bias = keys.flag("attention_bias"), values_are_keys = keys.flag("attention_k_eq_v");
  GqaSpec sliding = read_gqa(keys, model,
                             {.sliding_window = keys.count("sliding_window", 1, kMostPositions),
                              .qkv_bias = bias,
                              .output_bias = bias,
                              .qk_norm = GqaSpec::QkNorm::each_head,
                              .values = GqaSpec::Values::normed},
                             {RopeUse::Kind::none});
  sliding.score_scale = 1;
  GqaSpec full = sliding;
  full.sliding_window = 0;
  if (values_are_keys) full.values = GqaSpec::Values::normed_keys;
  auto types = read_layer_types(keys, model, {kSlidingAttention, kFullAttention}, [](Index layer) {
    return (layer + 1) % 6 == 0 ? kFullAttention : kSlidingAttention;
  });
  types.back() = kFullAttention;  // As transformers makes it.
  for (Index index = 0; LayerSpec& layer : model.layers)
    layer.mixer = types[index++] == kFullAttention ? full : sliding;
  read_gemma_layer_sizes(keys, model);

  if (keys.is_none("rope_parameters")) {
    keys.set(
        "rope_parameters",
        {{kSlidingAttention, {{"rope_type", "default"}, {"rope_theta", 1e4}}},
         {kFullAttention,
          {{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}, {"rope_theta", 1e6}}}});
  }
  ConfigReader by_type = keys.nested("rope_parameters", Json::object()).value();
  for (Index index = 0; LayerSpec& layer : model.layers) {
    auto& gqa = std::get<GqaSpec>(layer.mixer.value());
    gqa.rope = read_layer_rope(by_type, types[index++].c_str(), gqa.head_dim, model.max_positions);
  }
}

}  // namespace

Family gemma4_text() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 262144, "hidden_size": 2304, "num_hidden_layers": 30,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
    "max_position_embeddings": 131072, "intermediate_size": 9216, "sliding_window": 512,
    "pad_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": true,
    "hidden_size_per_layer_input": 256, "router_aux_loss_coef": 0})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    ModelSpec& spec = config.spec;
    keys.require_value("hidden_size_per_layer_input", 0);
    keys.require_value("num_kv_shared_layers", 0);
    keys.require_value("hidden_activation", "gelu_pytorch_tanh");
    keys.ignore({"vocab_size_per_layer_input", "use_double_wide_mlp"});
    read_gemma_attention(keys, spec);
    spec.multipliers.embedding = std::sqrt(spec.hidden);
    if (!keys.is_none("final_logit_softcapping"))
      spec.logit_soft_cap = keys.number("final_logit_softcapping");
    spec.feed_forward = {.activation = {Activation::Function::gelu_tanh},
                         .has_sandwich_norms = true,
                         .norm_name = "pre_feedforward_layernorm",
                         .moe_name = ""};
    if (!keys.flag("enable_moe_block"))
      return keys.ignore(
          {"num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size"});

    read_experts(
        keys, config,
        {.count = "num_experts", .width = "moe_intermediate_size", .top_k = "top_k_experts"});
    config.family_router.settings.shared_width = spec.dense_width;
    spec.moe.has_router_scales = true;
    spec.moe.router_name = "router";
    spec.moe.shared_expert_name = "";
  };
  return {.name = "gemma4_text",
          .architecture = "Gemma4ForCausalLM",
          .defaults = kDefaults,
          .read = read,
          .published = {.per_expert = std::nullopt,
                        .llama_cpp_adapter = ServedNames{{}, {"", "gate_up_proj"}, true}},
          .refusal_key = "hidden_activation",
          .wrapper = Wrapper{"gemma4", "Gemma4ForConditionalGeneration", true},
          .takes_mtp = false,
          .server_limit = ServerLimit{Server::llama_cpp,
                                      {"experts.down_proj"},
                                      "llama.cpp applies without the experts' scales"}};
}

}  // namespace turnout::families
