#pragma once

#include <string>
#include <vector>

#include "nn/moe/router_options.h"
#include "ops/activation.h"

// Submodules have the names that transformers gives them in memory.

namespace turnout {

/// What a model's dense MLPs and experts have in common.
struct FeedForwardSpec {
  Activation activation{};
  /// Gemma 4's norms after the branch, and its norms around each part of an MoE layer.
  bool has_sandwich_norms = false;

  std::string norm_name = "post_attention_layernorm";
  std::string dense_name = "mlp", moe_name = "mlp";  // The second is empty if the block is it.
  /// A dense MLP's or a shared expert's projections. One input name stands for gate and up fused,
  /// or for up alone.
  std::vector<std::string> input_names{"gate_proj", "up_proj"};
  std::string output_name = "down_proj";
};

/// A model's MoE layers, which are all alike.
struct MoeSpec {
  Index experts = 0, top_k = 0, expert_width = 0;
  /// If not 0, the routed experts work at this width, between two projections (Nemotron's
  /// LatentMoE).
  Index latent_width = 0;
  bool has_expert_biases = false;
  bool has_transposed_stacks = false;  // transformers has them as [experts, inputs, outputs].

  RouterOptions router{};  // It also has the shared expert's width.
  bool has_logit_bias = false;
  /// Gemma 4's router reads the residual stream through its own norm, and scales each expert.
  bool has_router_scales = false;
  bool gates_shared_expert = false;  // A learned sigmoid scales it, as in Qwen2-MoE.

  std::string router_name = "gate";
  /// Empty for `e_score_correction_bias` within the router.
  std::string balancing_bias_name{};
  /// Empty if the shared expert stands where a dense MLP would.
  std::string shared_expert_name = "shared_experts";
};

}  // namespace turnout
