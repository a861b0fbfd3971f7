// DeepSeek-V2: MLA, shared experts, and a softmax router that may be limited to groups.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family deepseek_v2() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 102400, "max_position_embeddings": 2048, "eos_token_id": 2,
    "intermediate_size": 11008, "moe_intermediate_size": 1407, "n_routed_experts": 64,
    "n_shared_experts": 2, "routed_scaling_factor": 1, "topk_method": "greedy",
    "first_k_dense_replace": 0, "router_aux_loss_coef": 0, "q_lora_rank": 1536,
    "kv_lora_rank": 512, "v_head_dim": 128, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "rope_interleave": true})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    keys.require_value("rope_interleave", true);
    set_mixers(keys, config.spec, read_mla(keys, config.spec));
    read_experts(keys, config,
                 {.count = "n_routed_experts",
                  .count_alias = "num_experts",
                  .width = "moe_intermediate_size"});
    read_first_dense_layers(keys, config.spec);
    keys.require_value("scoring_func", "softmax");
    keys.require_value(FamilyRouter::kNormalizeKey, false);
    config.family_router.normalize = false;
    RouterSettings& router = config.family_router.settings;
    router.scale = keys.number("routed_scaling_factor");
    router.shared_width = read_shared_width(keys, config.spec.moe);
    const Json method = keys.take("topk_method");
    if (method == "greedy") return keys.ignore({"n_group", "topk_group"});
    keys.check(method == "group_limited_greedy", "topk_method",
               "only greedy and group_limited_greedy are implemented");
    read_expert_groups(keys, config, 1);
    router.group_best = 1;
  };
  return {.name = "deepseek_v2",
          .architecture = "DeepseekV2ForCausalLM",
          .defaults = kDefaults,
          .read = read,
          .server_limit =
              ServerLimit{Server::llama_cpp,
                          {"q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"},
                          "llama.cpp does not apply in MLA"}};
}

}  // namespace turnout::families
