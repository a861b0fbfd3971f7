#pragma once

#include <string>
#include <vector>
#include "schedule/node.h"

namespace turnout {

enum class Phase : std::uint8_t {
  forward,
  recompute,  // Repeats a forward action for its activations, just before they are needed.
  backward_input,
  backward_weights,
  all_gather,      // Starts the all-gather of the node's sharded weights, for its next action.
  reduce_scatter,  // Starts summing the node's finished gradients over their replicas.
};

/// One phase of one node. A "pass" is all the actions of one micro-batch in one chunk of the model
/// (Megatron's virtual stage), forward and backward.
struct Action {
  Phase phase;
  NodeId node;
  Index microbatch = 0, chunk = 0;

  bool belongs_to_pass() const { return phase < Phase::all_gather; }
  bool runs_forward() const { return phase == Phase::forward || phase == Phase::recompute; }
  bool is(Phase its_phase, const NodeType& type) const {
    return phase == its_phase && node.is(type);
  }
  bool reads_weights() const;
  bool writes_gradients() const;
  /// It applies only in a layer that is expert-parallel.
  NodeType::AllToAll all_to_all() const;
  bool operator==(const Action&) const = default;
};

/// The order in which one rank works.
using Schedule = std::vector<Action>;

/// For example "backward experts 3".
std::string name_of(const Action& action);

/// Whether an action is the last of its pass, or the last of its pass's forward actions.
enum class Ending : std::uint8_t { nothing, forward, pass };
std::vector<Ending> endings_of(const Schedule& schedule, Index chunks);

/// The most passes that hold activations at once, and the most that hold temporaries too: those
/// that are not resting between their forward and their backward actions.
struct LivePasses {
  Index in_flight = 0, working = 0;
};
LivePasses count_live(const Schedule& schedule, Index chunks);

}  // namespace turnout
