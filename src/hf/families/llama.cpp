// Llama: a dense model with GQA.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family llama() {
  constexpr std::string_view kDefaults = R"({
    "max_position_embeddings": 2048, "eos_token_id": 2, "attention_bias": false,
    "intermediate_size": 11008})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    const bool bias = keys.flag("attention_bias");
    set_mixers(keys, config.spec,
               read_gqa(keys, config.spec, {.qkv_bias = bias, .output_bias = bias}));
  };
  return {.name = "llama", .architecture = "LlamaForCausalLM", .defaults = kDefaults, .read = read};
}

}  // namespace turnout::families
