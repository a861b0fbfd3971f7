// Mixtral: GQA with an optional sliding window, and experts in every layer.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family mixtral() {
  constexpr std::string_view kDefaults = R"({
    "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
    "rope_theta": 1e6, "eos_token_id": 2, "intermediate_size": 14336, "num_local_experts": 8,
    "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001, "sliding_window": null})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    set_mixers(keys, config.spec,
               read_gqa(keys, config.spec, {.sliding_window = read_window(keys)}));
    read_experts(keys, config, {.count = "num_local_experts", .count_alias = "num_experts"});
  };
  return {.name = "mixtral",
          .architecture = "MixtralForCausalLM",
          .defaults = kDefaults,
          .read = read,
          .published = {.renames = {{".mlp.", ".block_sparse_moe."}},
                        .per_expert = {{.gate = "w1", .up = "w3", .down = "w2"}}}};
}

}  // namespace turnout::families
