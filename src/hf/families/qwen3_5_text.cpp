// Qwen3.5 and 3.6 dense: three Gated DeltaNet layers to one of gated attention.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family qwen3_5_text() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 248320, "intermediate_size": 12288, "num_key_value_heads": 4,
    "num_attention_heads": 16, "head_dim": 256, "attention_bias": false,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": 4})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    read_delta_net_layers(keys, config.spec, false);
  };
  return {.name = "qwen3_5_text",
          .architecture = "Qwen3_5ForCausalLM",
          .defaults = kDefaults,
          .read = read,
          .wrapper = Wrapper{"qwen3_5", "Qwen3_5ForConditionalGeneration"},
          .takes_mtp = false};
}

}  // namespace turnout::families
