#pragma once

#include <string_view>

#include "io/json.h"

namespace turnout {

/// What sets one of transformers' model types apart.
struct Family {
  /// The RMSNorm of queries and keys.
  enum class HeadNorm : std::uint8_t { none, each_head, all_heads };
  /// Which layers have a sliding window, if one is set and `layer_types` is not.
  enum class Windows : std::uint8_t { every_layer, late_layers, early_even_layers };
  /// How `save_pretrained` names the experts' tensors.
  enum class Files : std::uint8_t { qwen, mixtral, granite };

  std::string_view name, architecture;
  /// JSON: the keys that its config has, and their defaults, over those that all have. A family has
  /// a feature if it has the key.
  std::string_view keys;
  HeadNorm head_norm = HeadNorm::none;
  Windows windows = Windows::every_layer;
  Files files = Files::qwen;
  // Parts of its parameters' names in memory.
  std::string_view mlp = "mlp.", router = "gate", shared = "shared_experts.";

  /// Null if there is none of that name.
  static const Family* find(std::string_view name);
  static std::string all_names();
  Json defaults() const;
};

}  // namespace turnout
