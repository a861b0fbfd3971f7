#include "plan/schedule.h"

namespace turnout {
namespace {

Schedule forward_pass(Index layers, Index microbatch) {
  Schedule actions{{Phase::forward, Node::embed, 0, microbatch}};
  for (Index layer = 0; layer < layers; ++layer) {
    for (const Node node :
         {Node::attention, Node::route, Node::dispatch, Node::experts, Node::combine}) {
      actions.push_back({Phase::forward, node, layer, microbatch});
    }
  }
  actions.push_back({Phase::forward, Node::head, 0, microbatch});
  return actions;
}

}  // namespace

bool defers_weight_gradient(Node node) {
  return node != Node::dispatch && node != Node::combine && node != Node::head;
}

Schedule forward_schedule(Index layers, Index microbatches) {
  Schedule schedule;
  for (Index microbatch = 0; microbatch < microbatches; ++microbatch) {
    const Schedule pass = forward_pass(layers, microbatch);
    schedule.insert(schedule.end(), pass.begin(), pass.end());
  }
  return schedule;
}

Schedule training_schedule(Index layers, Index microbatches, const Remat& remat) {
  Schedule schedule;
  for (Index microbatch = 0; microbatch < microbatches; ++microbatch) {
    const Schedule pass = forward_pass(layers, microbatch);
    schedule.insert(schedule.end(), pass.begin(), pass.end());
    for (Index i = std::ssize(pass) - 1; i >= 0; --i) {
      const Action& done = pass[i];
      // The experts' own backward action recomputes their pre-activations, and needs no more.
      if (remat.layers && done.node == Node::combine) {
        for (const Node node : {Node::attention, Node::route, Node::dispatch}) {
          schedule.push_back({Phase::recompute, node, done.layer, microbatch});
        }
      }
      schedule.push_back({Phase::backward_input, done.node, done.layer, microbatch});
      if (defers_weight_gradient(done.node)) {
        schedule.push_back({Phase::backward_weights, done.node, done.layer, microbatch});
      }
    }
  }
  return schedule;
}

}  // namespace turnout
