#pragma once

#include "hf/config/config_reader.h"
#include "nn/rope.h"

namespace turnout {

struct RopeKeys {
  RopeSpec rope;
  double mla_score_scale = 1;  // What DeepSeek's attention multiplies its scores by under YaRN.

  bool operator==(const RopeKeys&) const = default;
};

/// `dim` is how many elements of a head are rotated.
RopeKeys read_rope(ConfigReader& keys, Index dim, Index max_positions);

}  // namespace turnout
