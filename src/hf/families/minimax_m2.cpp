// MiniMax-M2: OLMoE's QK-norm, RoPE on a part of each head, and a sigmoid router with a balancing
// bias.

#include "hf/config/family_keys.h"
#include "model/limits.h"

namespace turnout::families {

Family minimax_m2() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 200064, "hidden_size": 3072, "num_hidden_layers": 62,
    "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 196608, "rope_theta": 5e6, "eos_token_id": 200020,
    "intermediate_size": 1536, "num_local_experts": 256, "num_experts_per_tok": 8,
    "router_aux_loss_coef": 0.001})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    ModelSpec& spec = config.spec;
    // The model was trained with `rotary_dim`, and vLLM obeys it. transformers reads only
    // partial_rotary_factor, so a saved config gets that too.
    const Index head_dim = keys.count("head_dim", 2, kWidestHead);
    const Index rotated = keys.is_none("rotary_dim") ? 0 : keys.count("rotary_dim", 2, head_dim);
    if (rotated > 0 && keys.is_none("partial_rotary_factor")) {
      const double share = static_cast<double>(rotated) / static_cast<double>(head_dim);
      keys.set("partial_rotary_factor", share);
      config.departures.push_back(fmt::format(
          "rotary_dim is obeyed, which transformers ignores; there, load the base model with "
          "partial_rotary_factor={}",
          share));
    }
    const GqaSpec gqa =
        read_gqa(keys, spec, {.qk_norm = GqaSpec::QkNorm::all_heads}, {RopeUse::Kind::partial});
    keys.check(rotated == 0 || rotated == gqa.rope.dim(), "rotary_dim",
               "partial_rotary_factor says otherwise");
    set_mixers(keys, spec, gqa);
    keys.require_value("attn_type_list", std::vector(spec.layers.size(), 1));
    keys.require_value("qk_norm_type", "per_layer");

    read_experts(keys, config, {.count = "num_local_experts", .count_alias = "num_experts"});
    keys.require_value("scoring_func", "sigmoid");
    keys.require_value("use_routing_bias", true);
    keys.require_value("shared_intermediate_size", 0);
    config.family_router.settings.score = RoutingOptions::Score::sigmoid;
    config.family_router.has_bias = true;
    spec.moe.balancing_bias_name = "e_score_correction_bias";
    // M2's configs also hold keys of MiniMax-M1, which no loader of M2 reads.
    keys.ignore({"mtp_transformer_layers", "num_mtp_modules", "use_mtp", "mlp_intermediate_size",
                 "shared_moe_mode", "layernorm_full_attention_beta",
                 "layernorm_linear_attention_beta", "layernorm_mlp_beta"});
  };
  return {.name = "minimax_m2",
          .architecture = "MiniMaxM2ForCausalLM",
          .defaults = kDefaults,
          .read = read,
          .published = {.renames = {{".mlp.", ".block_sparse_moe."}},
                        .per_expert = {{.gate = "w1", .up = "w3", .down = "w2"}}},
          .takes_mtp = false};
}

}  // namespace turnout::families
