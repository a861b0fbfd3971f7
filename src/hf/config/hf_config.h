#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "hf/config/attention_keys.h"
#include "hf/config/router_config.h"
#include "io/files.h"
#include "nn/finetune.h"
#include "schedule/action.h"

namespace turnout {

/// An architecture, as a Hugging Face config.json describes it.
struct ModelConfig {
  /// Granite's factors.
  struct Multipliers {
    double embedding = 1, residual = 1, logits = 1;
  };

  const Family* family = nullptr;
  Index vocabulary = 0, hidden = 0, layers = 0;
  Index experts = 0, top_k = 0, expert_width = 0, dense_width = 0;
  Index max_positions = 0;
  Index padding_token = -1;  // Its embedding is not trained.
  std::vector<Index> end_tokens;
  std::vector<bool> is_sparse;  // For each layer.
  bool normalize_top_k = false, tied_embeddings = false;
  bool gates_shared_expert = false;
  AttentionConfig attention;
  RouterConfig router;
  Multipliers multipliers;
  double norm_epsilon = 0, initializer_range = 0, aux_loss_coefficient = 0;

  // A run sets these, whatever config.json says.
  Index mtp_depth = 0;  // Layers of multi-token prediction.
  FinetuneSpec finetune;

  /// The JSON that this was read from. Keys that do not affect training are carried along.
  std::string source;

  /// The layers, and then one for each depth of prediction, of the last layer's kind.
  Index blocks() const { return layers + mtp_depth; }
  bool has_router(Index block) const { return is_sparse[std::min(block, layers - 1)]; }
  Index window_of(Index block) const { return attention.windows[std::min(block, layers - 1)]; }
  /// The stream is kept divided by the residual multiplier, so that branches add to it unscaled.
  /// Its norms then give the same result with this epsilon.
  float stream_epsilon() const {
    return static_cast<float>(norm_epsilon / (multipliers.residual * multipliers.residual));
  }
  /// 0 for the model proper.
  Index depth_of(NodeId site) const;

  /// Keys left out take transformers' defaults. What is not implemented is refused by name.
  static ModelConfig parse(const std::string& json, const Path& origin);

  /// The config.json to go with weights of the named PyTorch type. If transformers would route
  /// differently, it is one that transformers refuses.
  std::string to_json(std::string_view torch_dtype) const;
  /// Equal for two configs exactly when all the members from config.json but `source` are.
  std::string signature() const;
  /// In a few words, for the user.
  std::string summary(Index parameters) const;
};

/// What the names of a block's parameters start with.
std::string block_name(Index block);

}  // namespace turnout
