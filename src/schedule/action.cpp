#include "schedule/action.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>

namespace turnout {
namespace {

// A value for each pass of a schedule.
template <class Value>
class ByPass {
 public:
  explicit ByPass(Index chunks) : chunks_(chunks) {}

  Value& operator[](const Action& action) {
    const auto pass = static_cast<std::size_t>(action.microbatch * chunks_ + action.chunk);
    if (pass >= values_.size()) values_.resize(pass + 1);
    return values_[pass];
  }

 private:
  Index chunks_;
  std::vector<Value> values_;
};

bool is_block_node(Node node) { return node >= Node::attention && node <= Node::combine; }

}  // namespace

bool defers_weight_gradient(Node node) {
  using enum Node;
  return node == embed || node == merge || node == attention || node == route || node == experts;
}

bool reads_weights(const Action& action) {
  const Node node = action.site.node;
  if (node == Node::embed) return action.phase == Phase::forward;
  return action.phase <= Phase::backward_input &&
         (defers_weight_gradient(node) || node == Node::head);
}

bool writes_gradients(const Action& action) {
  return action.phase == Phase::backward_weights ||
         (action.phase == Phase::backward_input && reads_weights(action) &&
          action.site.node != Node::experts);
}

bool sends_tokens(const Action& action) {
  const Node node = action.site.node;
  if (action.phase == Phase::backward_input) return node == Node::combine || node == Node::dispatch;
  return action.phase <= Phase::recompute && node >= Node::route && node <= Node::experts;
}

bool awaits_tokens(const Action& action) {
  const Node node = action.site.node;
  if (action.phase == Phase::backward_input) return node == Node::experts || node == Node::route;
  return action.phase <= Phase::recompute && node >= Node::dispatch && node <= Node::combine;
}

int lane_of(Node node) {
  return node == Node::attention ? 1 : node == Node::route ? 2 : node == Node::experts ? 3 : 0;
}

std::string name_of(const Action& action) {
  constexpr std::array kPhases{"forward",         "recompute", "backward",
                               "weight gradient", "gather",    "reduce"};
  constexpr std::array kNodes{"embed",    "enter",   "merge",   "attention", "route",
                              "dispatch", "experts", "combine", "head",      "leave"};
  const auto [node, layer] = action.site;
  return fmt::format("{} {}{}", kPhases[static_cast<int>(action.phase)],
                     kNodes[static_cast<int>(node)],
                     is_block_node(node) || layer > 0 ? fmt::format(" {}", layer) : "");
}

std::vector<Ending> endings_of(const Schedule& schedule, Index chunks) {
  std::vector<Ending> endings(schedule.size());
  ByPass<std::optional<Phase>> next_phase(chunks);
  for (Index i = std::ssize(schedule) - 1; i >= 0; --i) {
    const Action& action = schedule[i];
    if (!action.belongs_to_pass()) continue;
    std::optional<Phase>& next = next_phase[action];
    if (!next) {
      endings[i] = Ending::pass;
    } else if (action.phase == Phase::forward && *next != Phase::forward) {
      endings[i] = Ending::forward;
    }
    next = action.phase;
  }
  return endings;
}

LivePasses count_live(const Schedule& schedule, Index chunks) {
  const std::vector<Ending> endings = endings_of(schedule, chunks);
  ByPass<LivePasses> share(chunks);
  LivePasses now, most;
  const auto set = [&](const Action& action, LivePasses value) {
    now.in_flight += value.in_flight - share[action].in_flight;
    now.working += value.working - share[action].working;
    share[action] = value;
    most = {std::max(most.in_flight, now.in_flight), std::max(most.working, now.working)};
  };
  for (std::size_t i = 0; i < schedule.size(); ++i) {
    if (!schedule[i].belongs_to_pass()) continue;
    set(schedule[i], {1, 1});
    if (endings[i] != Ending::nothing) set(schedule[i], {endings[i] == Ending::forward, 0});
  }
  return most;
}

}  // namespace turnout
