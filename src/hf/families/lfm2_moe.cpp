// LFM2-MoE: gated short convolutions with a few attention layers, and a sigmoid router.

#include "hf/config/family_keys.h"
#include "model/limits.h"

namespace turnout::families {

Family lfm2_moe() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 65536, "hidden_size": 2048, "num_key_value_heads": 8,
    "max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6, "pad_token_id": 0,
    "eos_token_id": 2, "tie_word_embeddings": true, "intermediate_size": 7168,
    "moe_intermediate_size": 1792, "num_experts": 32, "num_experts_per_tok": 4,
    "num_dense_layers": 2, "use_expert_bias": true, "routed_scaling_factor": 1,
    "norm_topk_prob": true, "conv_L_cache": 3, "router_aux_loss_coef": 0})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    ModelSpec& spec = config.spec;
    spec.norm_epsilon = keys.number("norm_eps");
    if (!keys.is_none("tie_embedding")) spec.tied_embeddings = keys.flag("tie_embedding");
    spec.names.final_norm = "embedding_norm";
    spec.names.mixer_norm = "operator_norm";
    const GqaSpec gqa = read_gqa(keys, spec,
                                 {.qk_norm = GqaSpec::QkNorm::each_head,
                                  .output_name = "out_proj",
                                  .norm_suffix = "layernorm"});
    const ShortConvSpec convolution{keys.count("conv_L_cache", 2, kMostTaps),
                                    keys.flag("conv_bias")};
    const auto types =
        read_layer_types(keys, spec, {"conv", kFullAttention}, [](Index) { return ""; });
    set_hybrid_mixers(spec, types, gqa, convolution, "conv");

    spec.feed_forward = {.norm_name = "ffn_norm",
                         .dense_name = "feed_forward",
                         .moe_name = "feed_forward",
                         .input_names = {"w1", "w3"},
                         .output_name = "w2"};
    read_experts(keys, config, {.count = "num_experts", .width = "moe_intermediate_size"});
    read_normalize(keys, config);
    read_first_dense_layers(keys, spec, "num_dense_layers");
    FamilyRouter& router = config.family_router;
    router.settings = {.score = RoutingOptions::Score::sigmoid,
                       .scale = keys.number("routed_scaling_factor")};
    router.has_bias = keys.flag("use_expert_bias");
    router.divisor_epsilon = 1e-6F;
    spec.moe.balancing_bias_name = "expert_bias";
  };
  return {.name = "lfm2_moe",
          .architecture = "Lfm2MoeForCausalLM",
          .defaults = kDefaults,
          .read = read,
          .published = {.per_expert = {{.gate = "w1", .up = "w3", .down = "w2"}}},
          .refusal_key = "use_cache"};
}

}  // namespace turnout::families
