#include "hf/presets.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/error.h"
#include "model/limits.h"

namespace turnout {
namespace {

struct Preset {
  std::string_view name;
  Index hidden, layers, experts, top_k, expert_width, positions;
  double initializer_range;
};

// Both read bytes. tiny is sized to learn the most from a megabyte of text in three minutes on
// two slow cores, where more steps beat more parameters.
constexpr std::array<Preset, 2> kPresets{
    {{"tiny", 64, 4, 8, 2, 64, 128, 0.1}, {"small", 512, 8, 32, 4, 256, 512, 0.03}}};

// The fewest that divide the heads, but at least four and at least a quarter of them.
Index default_kv_heads(Index heads) {
  return heads / largest_divisor(heads, std::min<Index>(heads / 4, 4));
}

Preset with_shape(Preset p, const PresetShape& shape) {
  const Index hidden = shape.hidden.value_or(p.hidden);
  p.expert_width =
      shape.expert_width.value_or(round_up(ceil_div(p.expert_width * hidden, p.hidden), 32));
  // A projection's outputs then start with the same variance at any width.
  const double narrowing = static_cast<double>(p.hidden) / static_cast<double>(hidden);
  p.initializer_range = std::round(1e4 * p.initializer_range * std::sqrt(narrowing)) / 1e4;
  p.hidden = hidden;
  p.layers = shape.layers.value_or(p.layers);
  p.experts = shape.experts.value_or(p.experts);
  p.top_k = shape.top_k.value_or(std::min(p.top_k, p.experts));
  require(p.top_k <= p.experts, "shape.top_k is {}; it cannot exceed shape.experts, which is {}",
          p.top_k, p.experts);
  require(p.layers * p.experts <= kMostExpertsInAll,
          "shape.experts is {}, in each of {} layers; a model can have at most {} in all",
          p.experts, p.layers, kMostExpertsInAll);
  return p;
}

}  // namespace

bool is_preset(std::string_view name) {
  return std::ranges::count(kPresets, name, &Preset::name) > 0;
}

HfConfig preset_config(std::string_view name, const PresetShape& shape) {
  expect(is_preset(name));
  const Preset p = with_shape(*std::ranges::find(kPresets, name, &Preset::name), shape);
  const Index heads =
      shape.heads.value_or(round_up(std::max<Index>(p.hidden / 64, 4), shape.kv_heads.value_or(1)));
  const Index kv_heads = shape.kv_heads.value_or(default_kv_heads(heads));
  require(heads % kv_heads == 0, "shape.kv_heads is {}; it must divide shape.heads, which is {}",
          kv_heads, heads);
  const Index head_dim = round_up(ceil_div(p.hidden, heads), 2);  // RoPE turns pairs.
  require(head_dim <= kWidestHead, "shape.heads is {}, so a head would be wider than {}; raise it",
          heads, kWidestHead);
  return HfConfig::parse(
      fmt::format(R"({{"model_type": "qwen3_moe", "vocab_size": 256, "hidden_size": {},
        "num_hidden_layers": {}, "num_attention_heads": {}, "num_key_value_heads": {},
        "head_dim": {}, "num_experts": {}, "num_experts_per_tok": {}, "moe_intermediate_size": {},
        "intermediate_size": {}, "max_position_embeddings": {}, "norm_topk_prob": true,
        "tie_word_embeddings": false, "hidden_act": "silu", "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0, "initializer_range": {}, "router_aux_loss_coef": 0.02}})",
                  p.hidden, p.layers, heads, kv_heads, head_dim, p.experts, p.top_k, p.expert_width,
                  std::min(p.top_k * p.expert_width, kWidestMlp), p.positions, p.initializer_range),
      p.name);
}

}  // namespace turnout
