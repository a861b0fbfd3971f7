// Qwen3-VL-MoE's text model: Qwen3-MoE, since on text alone M-RoPE is plain RoPE.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family qwen3_vl_moe_text() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24,
    "num_attention_heads": 16, "num_key_value_heads": 16, "max_position_embeddings": 128000,
    "rope_theta": 500000.0, "intermediate_size": 5632, "moe_intermediate_size": 1408,
    "num_experts": 60, "num_experts_per_tok": 4, "router_aux_loss_coef": 0.001,
    "decoder_sparse_step": 1, "attention_bias": false})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    const bool bias = keys.flag("attention_bias");
    set_mixers(
        keys, config.spec,
        read_gqa(keys, config.spec,
                 {.qkv_bias = bias, .output_bias = bias, .qk_norm = GqaSpec::QkNorm::each_head}));
    read_experts(keys, config,
                 {.count = "num_experts", .width = "moe_intermediate_size", .may_be_dense = true});
    read_sparse_step(keys, config.spec);
  };
  return {.name = "qwen3_vl_moe_text",
          .architecture = "Qwen3VLMoeTextModel",
          .defaults = kDefaults,
          .read = read,
          .published = {.per_expert = std::nullopt, .may_transpose_stacks = true},
          .wrapper = Wrapper{"qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration"},
          .takes_mtp = false};
}

}  // namespace turnout::families
