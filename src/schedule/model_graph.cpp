#include "schedule/model_graph.h"
#include <algorithm>

namespace turnout {

Schedule ModelGraph::forward_actions(Index part) const {
  Schedule actions;
  const auto add = [&](NodeId node) {
    actions.push_back({Phase::forward, node, 0, part / pipeline.stages});
  };
  if (part > 0) add({&kPipelineReceive});
  for (const auto* list : {&nodes, &mtp_nodes}) {
    for (const NodeId node : *list) {
      if (pipeline.part_of(node) == part) add(node);
    }
  }
  if (part < pipeline.parts() - 1) add({&kPipelineSend});
  return actions;
}

Schedule ModelGraph::backward_actions(Index part) const {
  const Schedule forward = forward_actions(part);
  Schedule actions;
  const auto add = [&](Phase phase, Action action) {
    action.phase = phase;
    actions.push_back(action);
  };
  // Each round takes a whole block, or one node that is outside blocks.
  for (auto last = forward.rbegin(); last != forward.rend();) {
    const NodeId node = last->node;
    const auto end = std::find_if(last + 1, forward.rend(), [&](const Action& earlier) {
      return !node.is_in_block() || !earlier.node.is_in_block() || earlier.node.layer != node.layer;
    });
    for (auto again = end.base(); remat.layers && again != last.base(); ++again) {
      if (again->node.type->is_recomputed) add(Phase::recompute, *again);
    }
    for (; last != end; ++last) {
      add(Phase::backward_input, *last);
      if (last->node.type->defers_weight_gradient) add(Phase::backward_weights, *last);
    }
  }
  return actions;
}

bool ModelGraph::starts_transfer(const Action& action) const {
  return action.is(Phase::forward, kPipelineSend) ||
         action.is(Phase::backward_input, kPipelineReceive) ||
         (action.all_to_all().starts && expert_parallel_layers.contains(action.node.layer));
}

bool ModelGraph::feeds_host(const Action& action) const {
  return action.all_to_all().feeds_experts && host_layers.contains(action.node.layer);
}

}  // namespace turnout
