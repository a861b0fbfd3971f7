// Qwen2 and Qwen2.5: a dense model with GQA and QKV biases.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family qwen2() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 151936, "num_key_value_heads": 32, "intermediate_size": 22016,
    "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    const GqaSpec gqa = read_gqa(keys, config.spec,
                                 {.sliding_window = read_switched_window(keys), .qkv_bias = true});
    const Index first = keys.count("max_window_layers", 0);
    set_mixers_by_layer_type(keys, config.spec, gqa, [&](Index layer) { return layer >= first; });
  };
  return {.name = "qwen2", .architecture = "Qwen2ForCausalLM", .defaults = kDefaults, .read = read};
}

}  // namespace turnout::families
