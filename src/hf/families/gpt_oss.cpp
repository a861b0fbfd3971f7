// gpt-oss: attention sinks, alternate sliding windows, and experts with biases and a clamped gate.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family gpt_oss() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 201088, "hidden_size": 2880, "num_hidden_layers": 36,
    "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64,
    "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 150000.0,
    "sliding_window": 128, "attention_bias": true, "intermediate_size": 2880,
    "num_local_experts": 128, "num_experts_per_tok": 4, "router_aux_loss_coef": 0.001})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    ModelSpec& spec = config.spec;
    if (keys.is_none("rope_parameters") && keys.is_none("rope_scaling")) {
      keys.set("rope_scaling", {{"rope_type", "yarn"},
                                {"factor", 32.0},
                                {"truncate", false},
                                {"original_max_position_embeddings", 4096}});
    }
    const bool bias = keys.flag("attention_bias");
    const GqaSpec gqa = read_gqa(keys, spec,
                                 {.sliding_window = read_window(keys),
                                  .qkv_bias = bias,
                                  .output_bias = bias,
                                  .has_sinks = true});
    set_mixers_by_layer_type(keys, spec, gqa, [](Index layer) { return layer % 2 == 0; });

    read_experts(keys, config, {.count = "num_local_experts", .count_alias = "num_experts"});
    // transformers reads none of these, and has the limit of 7 built in.
    keys.ignore({"experts_per_token", "initial_context_length"});
    keys.require_value("swiglu_limit", 7);
    spec.feed_forward.activation = kClampedSwiGlu;
    spec.moe.has_expert_biases = spec.moe.has_transposed_stacks = spec.moe.has_logit_bias = true;
    spec.moe.router_name = "router";
    // The published 0.9 makes the auxiliary loss larger than the language loss. transformers
    // applies it only if asked to, and its own default is 0.001.
    if (config.aux_loss_coefficient <= 0.1) return;
    config.departures.push_back(fmt::format(
        "router_aux_loss_coef={} would outweigh the language loss, so it counts as 0.001",
        config.aux_loss_coefficient));
    config.aux_loss_coefficient = 0.001;
  };
  constexpr ExpertNames kServed{"w1", "w3", "w2"};
  // llama.cpp's converter transposes what has gpt-oss's own names, which it cannot do to factors.
  // It takes Mixtral's for any family.
  const ServedNames for_llama_cpp{{{".mlp.experts.", ".block_sparse_moe.experts."}}, kServed, true};
  return {.name = "gpt_oss",
          .architecture = "GptOssForCausalLM",
          .defaults = kDefaults,
          .read = read,
          .published = {.per_expert = std::nullopt,
                        .served_adapter = ServedNames{{}, kServed},
                        .llama_cpp_adapter = for_llama_cpp},
          .refusal_key = "use_cache"};
}

}  // namespace turnout::families
