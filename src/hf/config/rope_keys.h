#pragma once

#include "hf/config/config_reader.h"

namespace turnout {

/// A model's rotary position embedding, with any scaling for longer contexts.
struct Rope {
  double theta = 0;
  /// For each pair of a head's elements, what multiplies its plain frequency.
  std::vector<double> slowing;
  double amplitude = 1;
  /// What DeepSeek's attention multiplies its scores by under YaRN.
  double latent_score_scale = 1;

  /// `width` is how many elements of a head turn.
  static Rope read(ConfigReader& keys, Index width, Index max_positions);

  Index width() const { return 2 * std::ssize(slowing); }
  std::vector<float> frequencies() const;
  bool operator==(const Rope&) const = default;
};

}  // namespace turnout
