#pragma once

#include <deque>
#include <set>

#include "model/parameter.h"

namespace turnout {

/// Which parts of a model a run trains. A pattern is a glob for whole dotted parts of a name, so
/// `q_proj`, `experts` and `layers.[0-3]` all work; and `router` is any family's.
struct Tuning {
  Index lora_rank = 0;  // 0 for no adapters.
  double lora_alpha = 0;
  /// With none, all the matrices of attention and of the feed-forward layers.
  std::vector<std::string> lora_targets{};
  /// For an adapter that exists: the names of the parameters that it adapts, in place of targets.
  std::set<std::string> adapted{};
  std::vector<std::string> freeze{};

  float lora_scale() const {
    return static_cast<float>(lora_alpha / static_cast<double>(lora_rank));
  }
  bool adapts(const Parameter& matrix) const;
  bool freezes(const Parameter& parameter) const;
  /// Refuses a pattern that does nothing, and a model with nothing left to train.
  void check(const std::deque<Parameter>& parameters) const;
};

}  // namespace turnout
