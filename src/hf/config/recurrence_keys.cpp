#include <fmt/format.h>

#include "hf/config/family_keys.h"
#include "io/non_finite.h"
#include "model/limits.h"

namespace turnout {

RecurrenceShape read_recurrence_shape(ConfigReader& keys, const RecurrenceKeys& names) {
  constexpr Index kWidestState = 1024;
  const RecurrenceShape shape{.heads = keys.count(names.heads, 1, kMostHeads),
                              .key_heads = keys.count(names.key_heads, 1, kMostHeads),
                              .key_dim = keys.count(names.key_dim, 1, kWidestState),
                              .value_dim = keys.count(names.value_dim, 1, kWidestState),
                              .taps = keys.count(names.taps, 2, kMostTaps)};
  keys.check(shape.heads % shape.key_heads == 0, names.key_heads,
             fmt::format("it must divide {}, which is {}", names.heads, shape.heads));
  return shape;
}

void read_step_limits(ConfigReader& keys, Mamba2Spec& mamba) {
  constexpr const char* kKey = "time_step_limit";
  if (keys.is_none(kKey)) return;
  const Json limits = keys.take(kKey);
  keys.check(limits.is_array() && limits.size() == 2 && limits[0].is_number() && limits[0] >= 0 &&
                 limits[0] <= 1e30 &&
                 (is_infinity(limits[1]) ||
                  (limits[1].is_number() && limits[1] > limits[0] && limits[1] <= 1e30)),
             kKey, "it must be a lowest step of 0 or more, and a highest that may be Infinity");
  mamba.min_step = limits[0];
  if (!is_infinity(limits[1])) mamba.max_step = limits[1];
}

void read_delta_net_layers(ConfigReader& keys, ModelSpec& model, bool packs_by_key_head) {
  model.has_zero_centered_norms = true;
  keys.require_value("attn_output_gate", true);
  if (keys.take("output_gate_type") != "silu") keys.require_value("output_gate_type", "swish");
  keys.ignore({"mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"});
  const bool bias = keys.flag("attention_bias");
  const GqaSpec gqa = read_gqa(keys, model,
                               {.qkv_bias = bias,
                                .output_bias = bias,
                                .qk_norm = GqaSpec::QkNorm::each_head,
                                .has_zero_centered_norms = true,
                                .has_output_gate = true},
                               {RopeUse::Kind::partial, 0.25});
  DeltaNetSpec delta_net{read_recurrence_shape(keys, {.heads = "linear_num_value_heads",
                                                      .key_heads = "linear_num_key_heads",
                                                      .key_dim = "linear_key_head_dim",
                                                      .value_dim = "linear_value_head_dim",
                                                      .taps = "linear_conv_kernel_dim"}),
                         model.norm_epsilon, packs_by_key_head};
  delta_net.shape.has_delta_rule = true;
  const Index interval = keys.count("full_attention_interval");
  const auto types = read_layer_types(
      keys, model, {kLinearAttention, kFullAttention},
      [&](Index layer) { return (layer + 1) % interval == 0 ? kFullAttention : kLinearAttention; });
  set_hybrid_mixers(model, types, gqa, delta_net, "linear_attn");
}

}  // namespace turnout
