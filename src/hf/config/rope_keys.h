#pragma once

#include "hf/config/config_reader.h"
#include "nn/rope.h"

namespace turnout {

struct RopeKeys {
  RopeSpec rope;
  double mla_score_scale = 1;  // What DeepSeek's attention multiplies its scores by under YaRN.

  bool operator==(const RopeKeys&) const = default;
};

/// How much of each head a family rotates.
struct RopeUse {
  enum class Kind : std::uint8_t { whole, partial, none };

  Kind kind = Kind::whole;
  double default_share = 1;  // Used if the config has no `partial_rotary_factor`.
};

RopeKeys read_rope(ConfigReader& keys, Index head_dim, Index max_positions, RopeUse use = {});

/// One entry of a `rope_parameters` that has one for each type of layer.
RopeSpec read_layer_rope(ConfigReader& by_type, const char* type, Index head_dim,
                         Index max_positions);

}  // namespace turnout
