#pragma once

#include <deque>
#include <map>
#include <set>

#include "nn/parameter.h"

namespace turnout {

constexpr const char* kHeadName = "lm_head.weight";

struct LoraSize {
  Index rank = 0;
  double alpha = 0;

  float scale() const { return static_cast<float>(alpha / static_cast<double>(rank)); }
};

/// Which parts of a model a run trains. A pattern is a glob for whole dotted parts of a name, so
/// `q_proj`, `experts` and `layers.[0-3]` all work; and `router` and `embed_tokens` are any
/// family's.
struct FinetuneSpec {
  Index lora_rank = 0;  // 0 for no adapters.
  double lora_alpha = 0;
  double lora_dropout = 0;  // On each adapter's input, in training only.
  /// If empty, all the matrices of the mixers and of the feed-forward branches get adapters.
  std::vector<std::string> lora_targets{};
  /// For an adapter that exists: the parameters that it adapts, by name, in place of targets.
  std::map<std::string, LoraSize> adapted{};
  std::vector<std::string> freeze{};
  bool is_inference = false;       // Adapters are then held in the precision that they are used in.
  bool trains_new_tokens = false;  // A new adapter then fills in `trained_tokens` from the data.
  bool adapts_router = false;      // It applies even if no target names the router.
  /// By the name of the embedding or the head: the tokens whose rows an adapter trains.
  std::map<std::string, std::vector<Index>> trained_tokens{};

  LoraSize size_of(const Parameter& matrix) const {
    return adapted.empty() ? LoraSize{lora_rank, lora_alpha} : adapted.at(matrix.name);
  }
  /// Whether a pattern of `freeze` matches it.
  bool is_named_frozen(const Parameter& parameter) const;
  bool adapts(const Parameter& matrix) const;
  bool freezes(const Parameter& parameter) const;
  /// Refuses a pattern that does nothing, and a model with nothing left to train.
  void check(const std::deque<Parameter>& parameters) const;
};

}  // namespace turnout
