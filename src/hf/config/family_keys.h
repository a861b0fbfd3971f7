#pragma once

#include "core/function_ref.h"
#include "hf/config/config_reader.h"
#include "hf/config/hf_config.h"
#include "hf/config/rope_keys.h"
#include "model/limits.h"

// Readers for the groups of config.json keys that several families have. A family's file calls
// those that apply to it. The *_keys.cpp files define them.

namespace turnout {

/// Adds the heads, RoPE and the usual score scale to `traits`, which has the window, the biases and
/// the QK-norm.
GqaSpec read_gqa(ConfigReader& keys, const ModelSpec& model, GqaSpec traits, RopeUse rope = {});
/// Also reads Granite's multipliers into `model`.
GqaSpec read_granite_attention(ConfigReader& keys, ModelSpec& model, RopeUse rope = {});
MlaSpec read_mla(ConfigReader& keys, const ModelSpec& model);
/// `sliding_window`, or 0 if that is null.
Index read_window(ConfigReader& keys);
/// The same, but 0 unless `use_sliding_window` is true.
Index read_switched_window(ConfigReader& keys);

constexpr const char* kFullAttention = "full_attention";
constexpr const char* kSlidingAttention = "sliding_attention";
constexpr const char* kLinearAttention = "linear_attention";

/// Returns one of `allowed` for each layer. It takes the older names "attention" and "mamba" too.
std::vector<std::string> read_layer_types(ConfigReader& keys, const ModelSpec& model,
                                          const std::vector<const char*>& allowed,
                                          FunctionRef<const char*(Index)> by_default,
                                          const char* key = "layer_types");

/// Gives every layer this mixer.
void set_mixers(ConfigReader& keys, ModelSpec& model, const MixerSpec& mixer);
/// Gives every layer `gqa`, with its window only where `layer_types` says so. Without that key,
/// `slides` decides for each layer.
void set_mixers_by_layer_type(ConfigReader& keys, ModelSpec& model, const GqaSpec& gqa,
                              FunctionRef<bool(Index)> slides);
/// Gives `gqa` to the layers whose type is full attention, and `other` to the rest, whose module
/// is named `other_name`.
void set_hybrid_mixers(ModelSpec& model, const std::vector<std::string>& types, const GqaSpec& gqa,
                       const MixerSpec& other, const char* other_name);

/// A family's names for the members of RecurrenceShape.
struct RecurrenceKeys {
  const char *heads, *key_heads, *key_dim, *value_dim, *taps;
};

RecurrenceShape read_recurrence_shape(ConfigReader& keys, const RecurrenceKeys& names);
/// `time_step_limit`.
void read_step_limits(ConfigReader& keys, Mamba2Spec& mamba);
/// The mixers and norms of Qwen3-Next and Qwen3.5.
void read_delta_net_layers(ConfigReader& keys, ModelSpec& model, bool packs_by_key_head);

/// A family's names for the sizes of its experts.
struct ExpertKeys {
  const char* count;
  const char* count_alias = "num_local_experts";  // transformers 5 accepts it, and may save it.
  const char* width = "intermediate_size";
  const char* top_k = "num_experts_per_tok";
  bool may_be_dense = false;  // A count of 0 is allowed.
};

/// Makes every layer an MoE layer, with a softmax router whose top-k weights are normalised.
void read_experts(ConfigReader& keys, HfConfig& config, const ExpertKeys& names);

// These refine what `read_experts` did.
/// `norm_topk_prob`.
void read_normalize(ConfigReader& keys, HfConfig& config);
/// Qwen's `decoder_sparse_step` and `mlp_only_layers`.
void read_sparse_step(ConfigReader& keys, ModelSpec& model);
void read_first_dense_layers(ConfigReader& keys, ModelSpec& model,
                             const char* key = "first_k_dense_replace");
/// Qwen's `shared_expert_intermediate_size`, for a shared expert with a sigmoid gate.
void read_gated_shared_expert(ConfigReader& keys, HfConfig& config);
/// DeepSeek's `n_group` and `topk_group`.
void read_expert_groups(ConfigReader& keys, HfConfig& config, Index smallest_group);
/// DeepSeek's `n_shared_experts`, which are one wider expert.
Index read_shared_width(ConfigReader& keys, const MoeSpec& moe);

/// `read_experts` for DeepSeek-V3's router, with its balancing bias and its shared experts.
void read_deepseek_v3_experts(ConfigReader& keys, HfConfig& config);

}  // namespace turnout
