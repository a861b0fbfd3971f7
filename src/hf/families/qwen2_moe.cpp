// Qwen2-MoE and Qwen1.5-MoE: GQA with QKV biases, and a shared expert with a sigmoid gate.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family qwen2_moe() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "qkv_bias": true,
    "num_attention_heads": 16, "num_key_value_heads": 16, "intermediate_size": 5632,
    "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632, "num_experts": 60,
    "num_experts_per_tok": 4, "norm_topk_prob": false, "router_aux_loss_coef": 0.001,
    "decoder_sparse_step": 1, "use_sliding_window": false, "sliding_window": 4096,
    "max_window_layers": 28})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    const GqaSpec gqa =
        read_gqa(keys, config.spec,
                 {.sliding_window = read_switched_window(keys), .qkv_bias = keys.flag("qkv_bias")});
    const Index end = keys.count("max_window_layers", 0);
    set_mixers_by_layer_type(keys, config.spec, gqa,
                             [&](Index layer) { return layer < end && layer % 2 == 0; });
    read_experts(keys, config,
                 {.count = "num_experts", .width = "moe_intermediate_size", .may_be_dense = true});
    read_normalize(keys, config);
    read_sparse_step(keys, config.spec);
    read_gated_shared_expert(keys, config);
  };
  return {.name = "qwen2_moe",
          .architecture = "Qwen2MoeForCausalLM",
          .defaults = kDefaults,
          .read = read};
}

}  // namespace turnout::families
