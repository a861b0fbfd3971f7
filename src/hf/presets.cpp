#include "hf/presets.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace turnout {
namespace {

struct Preset {
  std::string_view name;
  Index hidden, layers, heads, kv_heads, experts, top_k, expert_width, positions;
  double initializer_range;
};

// Both read bytes. tiny is sized to learn the most from a megabyte of text in three minutes on
// two slow cores, where more steps beat more parameters.
constexpr std::array<Preset, 2> kPresets{
    {{"tiny", 64, 4, 4, 4, 8, 2, 64, 128, 0.1}, {"small", 512, 8, 8, 4, 32, 4, 256, 512, 0.03}}};

}  // namespace

bool is_preset(std::string_view name) {
  return std::ranges::count(kPresets, name, &Preset::name) > 0;
}

HfConfig preset_config(std::string_view name) {
  expect(is_preset(name));
  const Preset& p = *std::ranges::find(kPresets, name, &Preset::name);
  return HfConfig::parse(
      fmt::format(R"({{"model_type": "qwen3_moe", "vocab_size": 256, "hidden_size": {},
        "num_hidden_layers": {}, "num_attention_heads": {}, "num_key_value_heads": {},
        "head_dim": {}, "num_experts": {}, "num_experts_per_tok": {}, "moe_intermediate_size": {},
        "intermediate_size": {}, "max_position_embeddings": {}, "norm_topk_prob": true,
        "tie_word_embeddings": false, "hidden_act": "silu", "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0, "initializer_range": {}, "router_aux_loss_coef": 0.02}})",
                  p.hidden, p.layers, p.heads, p.kv_heads, p.hidden / p.heads, p.experts, p.top_k,
                  p.expert_width, p.top_k * p.expert_width, p.positions, p.initializer_range),
      p.name);
}

}  // namespace turnout
