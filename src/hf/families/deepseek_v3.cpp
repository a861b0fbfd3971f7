// DeepSeek-V3: MLA, dense first layers, shared experts, and group-limited sigmoid routing with a
// balancing bias.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family deepseek_v3() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 129280, "hidden_size": 7168, "num_hidden_layers": 61, "attention_bias": false,
    "num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 4096,
    "eos_token_id": 1, "intermediate_size": 18432, "moe_intermediate_size": 2048,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8,
    "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": true,
    "first_k_dense_replace": 3, "q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "rope_interleave": true})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    set_mixers(keys, config.spec, read_mla(keys, config.spec));
    read_deepseek_v3_experts(keys, config);
    read_first_dense_layers(keys, config.spec);
  };
  return {.name = "deepseek_v3",
          .architecture = "DeepseekV3ForCausalLM",
          .defaults = kDefaults,
          .read = read,
          .server_limit = deepseek_v2().server_limit};
}

}  // namespace turnout::families
