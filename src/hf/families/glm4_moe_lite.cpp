// GLM-4.7-Flash: DeepSeek-V3 with other sizes, and a list of its dense layers.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family glm4_moe_lite() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 154880, "hidden_size": 2048, "num_hidden_layers": 47,
    "num_attention_heads": 20, "num_key_value_heads": 20, "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5, "eos_token_id": 1, "intermediate_size": 10240,
    "moe_intermediate_size": 1536, "n_routed_experts": 64, "n_shared_experts": 1,
    "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8,
    "norm_topk_prob": true, "q_lora_rank": 768, "kv_lora_rank": 512, "v_head_dim": 256,
    "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "rope_interleave": true})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    ModelSpec& spec = config.spec;
    set_mixers(keys, spec, read_mla(keys, spec));
    read_deepseek_v3_experts(keys, config);
    // transformers goes by the list alone, and without it makes one layer dense.
    keys.is_none("mlp_layer_types") ? keys.require_value("first_k_dense_replace", 1)
                                    : keys.ignore({"first_k_dense_replace"});
    const auto types = read_layer_types(
        keys, spec, {"dense", "sparse"},
        [](Index layer) { return layer == 0 ? "dense" : "sparse"; }, "mlp_layer_types");
    for (Index index = 0; LayerSpec& layer : spec.layers) {
      if (types[index++] == "dense") layer.feed_forward = LayerSpec::FeedForward::dense;
    }
  };
  return {.name = "glm4_moe_lite",
          .architecture = "Glm4MoeLiteForCausalLM",
          .defaults = kDefaults,
          .read = read,
          .server_limit = deepseek_v2().server_limit};
}

}  // namespace turnout::families
