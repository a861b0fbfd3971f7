#pragma once

#include "core/function_ref.h"
#include "hf/config/config_reader.h"
#include "hf/config/hf_config.h"
#include "model/limits.h"

// Readers for the groups of config.json keys that several families have. A family's file calls
// those that apply to it. attention_keys.cpp and moe_keys.cpp define them.

namespace turnout {

/// Adds the heads, RoPE and the usual score scale to `traits`, which has the window, the biases and
/// the QK-norm.
GqaSpec read_gqa(ConfigReader& keys, const ModelSpec& model, GqaSpec traits);
MlaSpec read_mla(ConfigReader& keys, const ModelSpec& model);
/// `sliding_window`, or 0 if that is null.
Index read_window(ConfigReader& keys);
/// The same, but 0 unless `use_sliding_window` is true.
Index read_switched_window(ConfigReader& keys);

/// Gives every layer this mixer.
void set_mixers(ConfigReader& keys, ModelSpec& model, const MixerSpec& mixer);
/// Gives every layer `gqa`, with its window only where `layer_types` says so. Without that key,
/// `slides` decides for each layer.
void set_mixers_by_layer_type(ConfigReader& keys, ModelSpec& model, const GqaSpec& gqa,
                              FunctionRef<bool(Index)> slides);

/// A family's names for the sizes of its experts.
struct ExpertKeys {
  const char* count;
  const char* count_alias = "num_local_experts";  // transformers 5 accepts it, and may save it.
  const char* width = "intermediate_size";
  bool may_be_dense = false;  // A count of 0 is allowed.
};

/// Makes every layer an MoE layer, with a softmax router whose top-k weights are normalised.
void read_experts(ConfigReader& keys, HfConfig& config, const ExpertKeys& names);

// These refine what `read_experts` did.
/// `norm_topk_prob`.
void read_normalize(ConfigReader& keys, HfConfig& config);
/// Qwen's `decoder_sparse_step` and `mlp_only_layers`.
void read_sparse_step(ConfigReader& keys, ModelSpec& model);
/// DeepSeek's `first_k_dense_replace`.
void read_first_dense_layers(ConfigReader& keys, ModelSpec& model);
/// DeepSeek-V3's router, with its balancing bias and its shared experts.
void read_grouped_sigmoid_router(ConfigReader& keys, HfConfig& config);

}  // namespace turnout
