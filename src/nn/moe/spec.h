#pragma once

#include <string>
#include "nn/moe/router_options.h"

namespace turnout {

/// A model's MoE layers, which are all alike. Each expert is a SwiGLU MLP.
struct MoeSpec {
  Index experts = 0, top_k = 0, expert_width = 0;
  RouterOptions router{};            // It also has the shared expert's width.
  bool gates_shared_expert = false;  // A learned sigmoid scales it, as in Qwen2-MoE.
  /// Submodules' names, as transformers has them in memory.
  std::string router_name = "gate", shared_expert_name = "shared_experts";
};

}  // namespace turnout
