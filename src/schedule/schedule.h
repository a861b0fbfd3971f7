#pragma once

#include "schedule/model_graph.h"

// The schedules of one stage. All of its ranks run the same one, which is what makes their
// exchanges match.

namespace turnout {

/// For evaluation and generation. It leaves out multi-token prediction, which only training uses.
Schedule forward_schedule(const ModelGraph& graph, Index stage, Index microbatches);

/// 1F1B, interleaved if there are several chunks, or ZB-H1. With several chunks, stages agree only
/// if there are at least as many micro-batches as stages.
Schedule training_schedule(const ModelGraph& graph, Index stage, Index microbatches);

/// The forward passes that a stage runs before it alternates.
Index warm_up_passes(const Pipeline& pipeline, Index stage, Index microbatches);

}  // namespace turnout
