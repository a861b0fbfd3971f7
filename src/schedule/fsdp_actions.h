#pragma once

#include "schedule/model_graph.h"

namespace turnout {

/// Adds `gather` and `reduce` actions, each as early as its lane's buffer and its input allow, but
/// behind any transfer of tokens that is about to start.
Schedule with_fsdp_actions(const Schedule& passes, const ModelGraph& graph);

}  // namespace turnout
