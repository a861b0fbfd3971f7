// Qwen3.5 and 3.6 MoE: three Gated DeltaNet layers to one of gated attention, and Qwen2-MoE's
// experts.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family qwen3_5_moe_text() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 248320, "num_hidden_layers": 40, "num_attention_heads": 16, "head_dim": 256,
    "attention_bias": false, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "full_attention_interval": 4, "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512, "router_aux_loss_coef": 0.001, "hidden_size": 2048,
    "num_key_value_heads": 2, "intermediate_size": 5632, "num_experts": 256,
    "num_experts_per_tok": 8})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    read_delta_net_layers(keys, config.spec, false);
    read_experts(keys, config, {.count = "num_experts", .width = "moe_intermediate_size"});
    read_gated_shared_expert(keys, config);
    keys.require_value("mlp_only_layers", Json::array());
    keys.require_value("decoder_sparse_step", 1);
  };
  return {.name = "qwen3_5_moe_text",
          .architecture = "Qwen3_5MoeForCausalLM",
          .defaults = kDefaults,
          .read = read,
          .wrapper = Wrapper{"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"},
          .takes_mtp = false};
}

}  // namespace turnout::families
