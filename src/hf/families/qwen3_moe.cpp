// Qwen3-MoE: GQA with a QK-norm over each head, and no shared expert.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family qwen3_moe() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "attention_bias": false,
    "num_key_value_heads": 4, "intermediate_size": 6144, "moe_intermediate_size": 768,
    "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false,
    "router_aux_loss_coef": 0.001, "decoder_sparse_step": 1, "use_sliding_window": false,
    "sliding_window": 4096})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    const bool bias = keys.flag("attention_bias");
    set_mixers(keys, config.spec,
               read_gqa(keys, config.spec,
                        {.sliding_window = read_switched_window(keys),
                         .qkv_bias = bias,
                         .output_bias = bias,
                         .qk_norm = GqaSpec::QkNorm::each_head}));
    read_experts(keys, config,
                 {.count = "num_experts", .width = "moe_intermediate_size", .may_be_dense = true});
    read_normalize(keys, config);
    read_sparse_step(keys, config.spec);
  };
  return {.name = "qwen3_moe",
          .architecture = "Qwen3MoeForCausalLM",
          .defaults = kDefaults,
          .read = read,
          .refusal_key = "norm_topk_prob"};
}

}  // namespace turnout::families
