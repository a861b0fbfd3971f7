#include "schedule/model_graph.h"

namespace turnout {

Schedule ModelGraph::forward_actions(Index part) const {
  Schedule actions;
  const auto add = [&](Node node, Index layer) {
    actions.push_back({Phase::forward, {node, layer}, 0, part / pipeline.stages});
  };
  const auto add_block = [&](Index layer) {
    using enum Node;
    for (const Node node : {attention, route, dispatch, experts, combine}) add(node, layer);
  };
  const bool is_last = part == pipeline.parts() - 1;
  add(part == 0 ? Node::embed : Node::enter, 0);
  for (Index layer = part == 0 ? 0 : pipeline.cuts[part - 1];
       layer < (is_last ? layers : pipeline.cuts[part]); ++layer) {
    add_block(layer);
  }
  add(is_last ? Node::head : Node::leave, 0);
  for (Index depth = 1; is_last && depth <= mtp_depth; ++depth) {
    add(Node::merge, depth);
    add_block(layers + depth - 1);
    add(Node::head, depth);
  }
  return actions;
}

Schedule ModelGraph::backward_actions(Index part) const {
  const Schedule forward = forward_actions(part);
  Schedule actions;
  for (auto done = forward.rbegin(); done != forward.rend(); ++done) {
    const auto add = [&](Phase phase, Node node) {
      actions.push_back({phase, {node, done->site.layer}, 0, done->chunk});
    };
    const Node node = done->site.node;
    // The experts' own backward action recomputes their pre-activations, and needs no more.
    if (remat.layers && node == Node::combine) {
      for (const Node again : {Node::attention, Node::route, Node::dispatch}) {
        add(Phase::recompute, again);
      }
    }
    add(Phase::backward_input, node);
    if (defers_weight_gradient(node)) add(Phase::backward_weights, node);
  }
  return actions;
}

bool ModelGraph::starts_transfer(const Action& action) const {
  return action.is(Phase::forward, Node::leave) || action.is(Phase::backward_input, Node::enter) ||
         (sends_tokens(action) && expert_parallel_layers.contains(action.site.layer));
}

}  // namespace turnout
