#pragma once

#include "core/function_ref.h"
#include "schedule/model_graph.h"

// Simulates a step's schedules. One rank stands for each stage. It has a link to other nodes and
// one within its own. Each sends activations in order, and weights in order, and never holds the
// processor up.

namespace turnout {

/// The seconds that an action takes, on the processor and on the link.
struct ActionCost {
  double compute = 0;
  double activations = 0;  // On the link: tokens, or what crosses to another stage.
  double weights = 0;      // On the link: weights or their gradients.
  double activations_in_node = 0, weights_in_node = 0;  // The same, on the link within the node.
};

struct Interval {
  double start = 0, end = 0;
};

struct Simulation {
  struct Stage {
    std::vector<Interval> actions;  // One for each action of its schedule.
    std::vector<Interval> transfers;
    double busy = 0;
  };

  double seconds = 0;
  std::vector<Stage> stages;

  /// The time that a stage does not compute, on average.
  double idle_seconds() const;
};

/// `schedules` has a training schedule for each stage. Throws std::logic_error if a pass lacks,
/// repeats or misplaces an action, or if the stages would wait on each other for ever.
Simulation simulate(const ModelGraph& graph, const std::vector<Schedule>& schedules,
                    Index microbatches,
                    FunctionRef<ActionCost(Index, const Action&)> cost_on_stage);

}  // namespace turnout
