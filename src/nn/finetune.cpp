#include "nn/finetune.h"

#include <fnmatch.h>

#include <algorithm>

#include "core/error.h"

namespace turnout {
namespace {

bool names(const std::string& pattern, const std::string& name) {
  const std::string dotted = "." + name + ".";
  return fnmatch(("*." + pattern + ".*").c_str(), dotted.c_str(), 0) == 0;
}

bool is_in_router(const Parameter& parameter) {
  using enum Role;
  const Role role = parameter.role;
  return role == router || role == balancing_bias || role == shared_expert_gate ||
         role == shared_expert_gate_bias;
}

bool selects(const std::string& pattern, const Parameter& parameter) {
  return names(pattern, parameter.name) || (pattern == "router" && is_in_router(parameter)) ||
         (pattern == "embed_tokens" && parameter.role == Role::embedding);
}

// Users also know the experts' matrices by the names that they have in files.
bool selects_stack_as(const std::string& pattern, const Parameter& stack, const char* name,
                      const char* mixtrals) {
  const std::string stem = stack.module_name() + ".";
  return names(pattern, stem + name) || names(pattern, stem + mixtrals);
}

// A fused gate_up_proj can be half selected. Bit 0 stands for its gate half and bit 1 for its up
// half; any other parameter has both bits or neither.
int sides_selected(const std::string& pattern, const Parameter& parameter) {
  if (selects(pattern, parameter)) return 3;
  if (parameter.role == Role::expert_down)
    return selects_stack_as(pattern, parameter, "down_proj", "w2") ? 3 : 0;
  if (parameter.role != Role::expert_gate_up) return 0;
  return (selects_stack_as(pattern, parameter, "gate_proj", "w1") ? 1 : 0) |
         (selects_stack_as(pattern, parameter, "up_proj", "w3") ? 2 : 0);
}

bool any_selects(const std::vector<std::string>& patterns, const Parameter& parameter,
                 std::string_view setting) {
  int sides = 0;
  for (const std::string& pattern : patterns) sides |= sides_selected(pattern, parameter);
  require(sides == 0 || sides == 3,
          "{}: it names only half of {}, which holds the experts' gate and up projections; name "
          "both, or neither",
          setting, parameter.name);
  return sides == 3;
}

bool is_every_matrix(const std::string& target) { return target == "all-linear"; }

}  // namespace

bool FinetuneSpec::is_named_frozen(const Parameter& parameter) const {
  return any_selects(freeze, parameter, "freeze");
}

bool FinetuneSpec::adapts(const Parameter& matrix) const {
  if (lora_rank == 0 || !matrix.takes_adapter) return false;
  if (!adapted.empty()) return adapted.contains(matrix.name);
  if (is_named_frozen(matrix)) return false;
  const bool takes_all = lora_targets.empty() || std::ranges::any_of(lora_targets, is_every_matrix);
  if (!is_in_router(matrix)) return takes_all || any_selects(lora_targets, matrix, "lora.targets");
  if (adapts_router) return true;
  // The router is adapted only if named itself: "mlp" or "layers.3" is not expected to reach it.
  return std::ranges::any_of(lora_targets, [&](const std::string& target) {
    return (target.ends_with("router") || target.ends_with("gate") ||
            target.ends_with("gate.weight")) &&
           selects(target, matrix);
  });
}

bool FinetuneSpec::freezes(const Parameter& parameter) const {
  if (parameter.adapts != nullptr) return is_named_frozen(*parameter.adapts);
  return lora_rank > 0 || is_named_frozen(parameter);
}

void FinetuneSpec::check(const std::deque<Parameter>& parameters) const {
  const auto any = [&](const auto& holds) { return std::ranges::any_of(parameters, holds); };
  for (const std::string& pattern : freeze) {
    require(any([&](const Parameter& each) { return sides_selected(pattern, each) > 0; }),
            "freeze: '{}' matches no parameter; give whole parts of names, such as router, "
            "embed_tokens or layers.0. 'turnout plan --json' lists them",
            pattern);
  }
  for (const std::string& target : lora_targets) {
    require(is_every_matrix(target) || any([&](const Parameter& each) {
              return each.role == Role::lora_a && sides_selected(target, *each.adapts) > 0;
            }),
            "lora.targets: '{}' matches no matrix that can take an adapter and is not frozen; give "
            "parts of names, such as q_proj, self_attn, experts or router",
            target);
  }
  require(any([](const Parameter& each) { return each.is_trained(); }),
          "freeze leaves nothing to train; narrow it");
}

}  // namespace turnout
