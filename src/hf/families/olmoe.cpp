// OLMoE: attention with a QK-norm over all of a token's heads together.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family olmoe() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 50304, "hidden_size": 2048, "num_hidden_layers": 16, "attention_bias": false,
    "num_attention_heads": 16, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    "pad_token_id": 1, "eos_token_id": 50279, "intermediate_size": 2048, "num_experts": 64,
    "num_experts_per_tok": 8, "norm_topk_prob": false, "router_aux_loss_coef": 0.01})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    const bool bias = keys.flag("attention_bias");
    set_mixers(keys, config.spec,
               read_gqa(keys, config.spec,
                        {.qkv_bias = bias,
                         .output_bias = bias,
                         .qk_norm = GqaSpec::QkNorm::all_heads,
                         .clip = keys.is_none("clip_qkv") ? 0 : keys.number("clip_qkv")}));
    read_experts(keys, config, {.count = "num_experts"});
    read_normalize(keys, config);
  };
  return {.name = "olmoe", .architecture = "OlmoeForCausalLM", .defaults = kDefaults, .read = read};
}

}  // namespace turnout::families
