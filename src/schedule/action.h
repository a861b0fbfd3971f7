#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "core/integers.h"

// The words that schedules are written in.

namespace turnout {

/// A model is `embed`, each block's five nodes, and `head`; then, for each depth of multi-token
/// prediction, `merge`, a block and `head`. Where a pipeline cuts it, there are `leave` and
/// `enter`.
enum class Node : std::uint8_t {
  embed,
  enter,
  merge,
  attention,
  route,
  dispatch,
  experts,
  combine,
  head,
  leave
};

/// One node of a model.
struct NodeId {
  Node node = Node::embed;
  Index layer = 0;  // The block; for merge and head, the depth; else 0.

  auto operator<=>(const NodeId&) const = default;
};

enum class Phase : std::uint8_t {
  forward,
  recompute,  // Repeats a forward action for what it saves, just before that is needed.
  backward_input,
  backward_weights,
  gather,  // Starts to collect the site's split weights, for its next action.
  reduce,  // Starts to sum the site's finished gradients over their replicas.
};

/// A "pass" is one micro-batch's trip through one of a rank's chunks of the model, and back.
struct Action {
  Phase phase;
  NodeId site;
  Index microbatch = 0, chunk = 0;

  bool belongs_to_pass() const { return phase < Phase::gather; }
  bool is(Phase its_phase, Node node) const { return phase == its_phase && site.node == node; }
  bool operator==(const Action&) const = default;
};

/// The order in which one rank works.
using Schedule = std::vector<Action>;

/// Whether the node leaves its matrices' gradients to an action of its own. The head does not: it
/// would have to keep the logits.
bool defers_weight_gradient(Node node);
bool reads_weights(const Action& action);
bool writes_gradients(const Action& action);

/// In a layer whose tokens travel, whether the action ends by starting an exchange of them or of
/// their counts, and whether it needs those that its pass started.
bool sends_tokens(const Action& action);
bool awaits_tokens(const Action& action);

/// Nodes of one lane take turns with one buffer for gathered weights, and with one for each phase's
/// gradients. So a transfer has a whole layer to hide behind.
constexpr int kLanes = 4;
int lane_of(Node node);

/// For example "backward experts 3".
std::string name_of(const Action& action);

/// What an action is the last of, in its pass.
enum class Ending : std::uint8_t { nothing, forward, pass };
std::vector<Ending> endings_of(const Schedule& schedule, Index chunks);

/// The most passes that are in flight at once, and the most that are not resting between their
/// forward and their backward actions.
struct LivePasses {
  Index in_flight = 0, working = 0;
};
LivePasses count_live(const Schedule& schedule, Index chunks);

}  // namespace turnout
