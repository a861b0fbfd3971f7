#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "io/files.h"
#include "model/router_config.h"
#include "plan/action.h"

namespace turnout {

/// A Qwen3-MoE architecture, as a Hugging Face config.json describes it.
struct ModelConfig {
  Index vocabulary = 0, hidden = 0, layers = 0;
  Index heads = 0, kv_heads = 0, head_dim = 0;
  Index experts = 0, top_k = 0, expert_width = 0, dense_width = 0;
  Index max_positions = 0;
  Index padding_token = -1;  // Its embedding is not trained.
  std::vector<Index> end_tokens;
  std::vector<bool> is_sparse;  // For each layer.
  bool normalize_top_k = false, tied_embeddings = false;
  RouterConfig router;
  double rope_theta = 0, norm_epsilon = 0, initializer_range = 0, aux_loss_coefficient = 0;

  /// Layers of multi-token prediction. A run sets it, whatever config.json says.
  Index mtp_depth = 0;

  /// The JSON that this was read from. Keys that do not affect training are carried along.
  std::string source;

  /// The layers, and then one for each depth of prediction, of the last layer's kind.
  Index blocks() const { return layers + mtp_depth; }
  bool has_router(Index block) const { return is_sparse[std::min(block, layers - 1)]; }
  /// 0 for the model proper.
  Index depth_of(Site site) const;

  /// Keys left out take transformers' defaults. What is not implemented is refused by name.
  static ModelConfig parse(const std::string& json, const Path& origin);

  /// The config.json to go with weights of the named PyTorch type. If transformers would route
  /// differently, it is one that transformers refuses.
  std::string to_json(std::string_view torch_dtype) const;
  /// Equal for two configs exactly when all the members but `source` and `mtp_depth` are.
  std::string signature() const;
};

/// What the names of a block's parameters start with.
std::string block_name(Index block);

}  // namespace turnout
