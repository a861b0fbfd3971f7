#pragma once

#include <cstdint>
#include <vector>

#include "core/integers.h"

namespace turnout {

/// A model is `embed`, then each block's five nodes, then `head`.
enum class Node : std::uint8_t { embed, attention, route, dispatch, experts, combine, head };

/// `recompute` repeats a forward action for what it saves, just before the backward ones need it.
enum class Phase : std::uint8_t { forward, recompute, backward_input, backward_weights };

/// What is computed again in place of being saved. Neither choice changes a bit of the results.
struct Remat {
  double save_factor = 2;
  bool layers = false;
};

struct Action {
  Phase phase;
  Node node;
  Index layer;  // 0 for embed and head.
  Index microbatch;
};

/// The order in which one rank works. A micro-batch is in flight from its first action to its last.
using Schedule = std::vector<Action>;

/// Whether the node leaves its weight gradient to an action of its own. The head does not: it
/// would have to keep the logits.
bool defers_weight_gradient(Node node);

Schedule forward_schedule(Index layers, Index microbatches);
/// Each micro-batch goes forward and then backward, with every weight gradient taken at once.
Schedule training_schedule(Index layers, Index microbatches, const Remat& remat);

}  // namespace turnout
