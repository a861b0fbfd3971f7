#pragma once

#include "hf/config/family.h"
#include "hf/config/rope_keys.h"

namespace turnout {

struct ModelConfig;

struct AttentionConfig {
  /// DeepSeek's multi-head latent attention.
  struct Latent {
    Index query_rank = 0;  // 0 if queries are projected in one step.
    Index key_rank = 0;
    bool interleaved = false;

    bool operator==(const Latent&) const = default;
  };

  Index heads = 0, kv_heads = 0, head_dim = 0, value_dim = 0;
  double score_scale = 0;
  bool input_bias = false, output_bias = false;
  Family::HeadNorm head_norm = Family::HeadNorm::none;
  std::vector<Index> windows;  // For each layer; 0 is none.
  Rope rope;                   // It turns the end of each head.
  std::optional<Latent> latent;

  /// `model` has its family and sizes.
  static AttentionConfig read(ConfigReader& keys, const ModelConfig& model);

  bool operator==(const AttentionConfig&) const = default;
};

}  // namespace turnout
