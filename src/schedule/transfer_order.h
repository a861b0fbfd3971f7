#pragma once

#include "schedule/pipeline.h"

// When a pipeline stage starts its sends and receives, and when it waits for them.

namespace turnout {

/// One micro-batch's activations, or their gradient, across the cut that follows `part`.
struct StageTransfer {
  bool is_forward;
  Index part, microbatch;

  auto operator<=>(const StageTransfer&) const = default;
};

struct TransferStep {
  enum class Kind : std::uint8_t { send, receive, wait };

  Kind kind;
  StageTransfer transfer;
};

/// Entry i comes before action i, and the last entry after the last action.
using TransferSteps = std::vector<std::vector<TransferStep>>;

/// Each starts as soon as its buffer allows, so that it needs nothing of a rank that is busy. A
/// chunk has one inbox for activations, and a stage one outbox for gradients.
TransferSteps eager_transfers(const Schedule& schedule, const Pipeline& pipeline, Index stage,
                              Index microbatches);

/// For NCCL, where a send or a receive blocks until the other runs. Given every stage's schedule,
/// it simulates them, and both ends start a transfer at the moment when the later would have. All
/// stages then follow one order, so none can wait for ever, and neither end holds SMs for long.
TransferSteps paired_transfers(const std::vector<Schedule>& schedules, const Pipeline& pipeline,
                               Index stage, Index microbatches);

}  // namespace turnout
