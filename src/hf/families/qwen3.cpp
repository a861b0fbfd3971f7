// Qwen3: a dense model with GQA and a QK-norm over each head.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family qwen3() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 151936, "num_key_value_heads": 32, "head_dim": 128, "attention_bias": false,
    "intermediate_size": 22016, "use_sliding_window": false, "sliding_window": 4096,
    "max_window_layers": 28})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    const bool bias = keys.flag("attention_bias");
    const GqaSpec gqa = read_gqa(keys, config.spec,
                                 {.sliding_window = read_switched_window(keys),
                                  .qkv_bias = bias,
                                  .output_bias = bias,
                                  .qk_norm = GqaSpec::QkNorm::each_head});
    const Index first = keys.count("max_window_layers", 0);
    set_mixers_by_layer_type(keys, config.spec, gqa, [&](Index layer) { return layer >= first; });
  };
  return {.name = "qwen3", .architecture = "Qwen3ForCausalLM", .defaults = kDefaults, .read = read};
}

}  // namespace turnout::families
