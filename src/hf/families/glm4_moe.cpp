// GLM-4.5 to 4.7: GQA with RoPE on half of each head, and DeepSeek-V3's experts.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family glm4_moe() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 151552, "num_hidden_layers": 46, "num_attention_heads": 96,
    "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
    "intermediate_size": 10944, "moe_intermediate_size": 1408, "n_routed_experts": 128,
    "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1,
    "routed_scaling_factor": 1, "norm_topk_prob": true, "first_k_dense_replace": 1})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    using enum GqaSpec::QkNorm;
    set_mixers(keys, config.spec,
               read_gqa(keys, config.spec,
                        {.qkv_bias = keys.flag("attention_bias"),
                         .qk_norm = keys.flag("use_qk_norm") ? each_head : none},
                        {RopeUse::Kind::partial, 0.5}));
    read_deepseek_v3_experts(keys, config);
    read_first_dense_layers(keys, config.spec);
  };
  return {.name = "glm4_moe",
          .architecture = "Glm4MoeForCausalLM",
          .defaults = kDefaults,
          .read = read};
}

}  // namespace turnout::families
