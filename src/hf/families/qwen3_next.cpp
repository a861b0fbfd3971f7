// Qwen3-Next: as Qwen3.5's MoE, but with DeltaNet's input projections packed by key head.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family qwen3_next() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 151936, "num_hidden_layers": 48, "num_attention_heads": 16, "head_dim": 256,
    "attention_bias": false, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "full_attention_interval": 4, "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512, "router_aux_loss_coef": 0.001, "hidden_size": 2048,
    "num_key_value_heads": 2, "intermediate_size": 5632, "num_experts": 512,
    "num_experts_per_tok": 10, "norm_topk_prob": true, "decoder_sparse_step": 1})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    read_delta_net_layers(keys, config.spec, true);
    read_experts(keys, config,
                 {.count = "num_experts", .width = "moe_intermediate_size", .may_be_dense = true});
    read_normalize(keys, config);
    read_sparse_step(keys, config.spec);
    read_gated_shared_expert(keys, config);
  };
  return {.name = "qwen3_next",
          .architecture = "Qwen3NextForCausalLM",
          .defaults = kDefaults,
          .read = read,
          .takes_mtp = false,
          .server_limit = ServerLimit{
              Server::llama_cpp, {"in_proj_qkvz"}, "llama.cpp's converter cannot split"}};
}

}  // namespace turnout::families
