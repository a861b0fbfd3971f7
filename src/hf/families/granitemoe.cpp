// Granite MoE: GQA, with embedding, attention, residual and logit scaling.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family granitemoe() {
  constexpr std::string_view kDefaults = R"({
    "max_position_embeddings": 2048, "eos_token_id": 2, "attention_bias": false,
    "intermediate_size": 11008, "num_local_experts": 8, "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.001, "embedding_multiplier": 1, "logits_scaling": 1,
    "residual_multiplier": 1, "attention_multiplier": 1})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    ModelSpec& spec = config.spec;
    set_mixers(keys, spec, read_granite_attention(keys, spec));
    read_experts(keys, config, {.count = "num_local_experts", .count_alias = "num_experts"});
    spec.feed_forward.moe_name = "block_sparse_moe";
    spec.moe.router_name = "router";
  };
  return {.name = "granitemoe",
          .architecture = "GraniteMoeForCausalLM",
          .defaults = kDefaults,
          .read = read,
          .published = {.renames = {{".experts.gate_up_proj", ".input_linear.weight"},
                                    {".experts.down_proj", ".output_linear.weight"},
                                    {".router.weight", ".router.layer.weight"}},
                        .per_expert = std::nullopt,
                        .served_adapter = ServedNames{{{".router.", ".gate."}}},
                        .llama_cpp_adapter = ServedNames{
                            {{".experts.", "."}}, {"", "input_linear", "output_linear"}, true}}};
}

}  // namespace turnout::families
