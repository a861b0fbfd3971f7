#pragma once

#include <optional>
#include <string>
#include <vector>
#include "nn/finetune.h"
#include "nn/mixers/spec.h"
#include "nn/moe/spec.h"

namespace turnout {

/// One decoder block. It has a residual branch for each of the two parts that is present.
struct LayerSpec {
  enum class FeedForward : std::uint8_t { none, dense, moe };

  std::optional<MixerSpec> mixer{};
  FeedForward feed_forward = FeedForward::dense;
  std::string mixer_name = "self_attn";
};

/// A decoder-only language model, whatever family or file it came from.
struct ModelSpec {
  /// Granite's factors on the embedding, on each residual branch, and on the logits.
  struct Multipliers {
    double embedding = 1, residual = 1, logits = 1;
  };

  /// Modules' names, as transformers has them in memory.
  struct Names {
    std::string trunk = "model.";  // The prefix of all but the LM head.
    std::string embedding = "embed_tokens", final_norm = "norm", mixer_norm = "input_layernorm";
  };

  Index vocabulary = 0, hidden = 0, max_positions = 0;
  std::vector<LayerSpec> layers{};
  Index dense_width = 0;
  MoeSpec moe{};
  FeedForwardSpec feed_forward{};
  Names names{};
  bool tied_embeddings = false;
  Index padding_token = -1;  // Its embedding is not trained.
  Multipliers multipliers{};
  double logit_soft_cap = 0;  // 0 for none.
  bool has_zero_centered_norms = false;
  double norm_epsilon = 0, initializer_range = 0;

  // A run's settings decide these three.
  Index mtp_depth = 0;  // Layers of multi-token prediction.
  FinetuneSpec finetune{};
  QuantizationSpec quantization{};

  Index layer_count() const { return std::ssize(layers); }
  /// The layers, and then one for each depth of multi-token prediction.
  Index blocks() const { return layer_count() + mtp_depth; }
  /// An MTP block is of the last layer's kind.
  const LayerSpec& block(Index index) const { return layers[std::min(index, layer_count() - 1)]; }
  bool is_moe(Index index) const {
    return block(index).feed_forward == LayerSpec::FeedForward::moe;
  }
  Index moe_layer_count() const;
  std::string embedding_name() const { return names.trunk + names.embedding + ".weight"; }
  /// What the names of a block's parameters start with.
  std::string block_name(Index block) const;
  /// The depth of multi-token prediction that a node belongs to; 0 for the model proper.
  Index mtp_depth_of(NodeId node) const;
};

}  // namespace turnout
