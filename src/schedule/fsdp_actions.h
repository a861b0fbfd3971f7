#pragma once

#include "schedule/model_graph.h"

namespace turnout {

/// Adds `all_gather` and `reduce_scatter` actions, each as early as its buffer and its input allow,
/// but behind any transfer of tokens that is about to start.
Schedule with_fsdp_actions(const Schedule& passes, const ModelGraph& graph);

}  // namespace turnout
