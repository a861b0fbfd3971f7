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

}  // namespace

bool Action::reads_weights() const {
  if (phase == Phase::backward_input) return node.type->reads_weights_backward;
  return runs_forward() && node.type->reads_weights_forward;
}

bool Action::writes_gradients() const {
  return phase == Phase::backward_weights ||
         (phase == Phase::backward_input && node.type->writes_gradients_with_input);
}

NodeType::AllToAll Action::all_to_all() const {
  if (phase == Phase::backward_input) return node.type->backward;
  return runs_forward() ? node.type->forward : NodeType::AllToAll{};
}

std::string name_of(const Action& action) {
  constexpr std::array kPhases{"forward",         "recompute",  "backward",
                               "weight gradient", "all-gather", "reduce-scatter"};
  const NodeId node = action.node;
  return fmt::format("{} {}{}", kPhases[static_cast<int>(action.phase)], node.type->name,
                     node.is_in_block() || node.layer > 0 ? fmt::format(" {}", node.layer) : "");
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
