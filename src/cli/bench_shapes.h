#pragma once

#include <array>
#include <string_view>

#include "core/integers.h"

// The expert layers that the benchmarks time.

namespace turnout::cli {

struct LayerShape {
  std::string_view name;
  Index tokens, hidden, width, experts, top_k;
};

constexpr std::array<LayerShape, 5> kShapes{{{"fine", 4096, 512, 128, 64, 8},
                                             {"granite-1b", 2048, 1024, 512, 32, 8},
                                             {"olmoe", 1024, 2048, 1024, 64, 8},
                                             {"qwen3-30b", 1024, 2048, 768, 128, 8},
                                             {"coarse", 2048, 1024, 3584, 8, 2}}};

}  // namespace turnout::cli
