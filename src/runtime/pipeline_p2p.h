#pragma once

#include "comm/communicator.h"
#include "data/token_batch.h"
#include "model/model.h"
#include "schedule/transfer_order.h"

namespace turnout {

/// Carries the stream to the next stage of a pipeline, and its gradient back.
class PipelineP2p {
 public:
  PipelineP2p(Context& context, Communicator& comm, const Layout& layout, Index rank, Index hidden,
              Index reserved_bytes);

  /// The ranks before and after this one; none without a pipeline.
  std::vector<Index> peers() const;

  /// Each chunk must take the micro-batches in order.
  void begin(std::span<const TokenBatch> batches);
  /// Moves the stream of an `enter` or `leave` action from or to its transfer's buffer.
  void run(const Action& action, const PassState& state);
  void take(std::span<const TransferStep> steps);

  Index peak_bytes() const { return arena_.peak_bytes(); }
  void poison() { arena_.poison(); }

 private:
  Tensor buffer_of(const TransferStep& step) const;
  Index rank_at(Index part) const { return mesh_.moved(rank_, Axis::stage, part % stages_); }

  Context& context_;
  Communicator& comm_;
  Mesh mesh_;
  Index rank_, stage_, stages_, hidden_;
  std::span<const TokenBatch> batches_;
  Arena arena_;
  std::vector<Tensor> inboxes_;  // By chunk.
  Tensor outbox_;                // For gradients, so that their pass can end.
  /// What a pass lends at its `leave`: its stream to send, and room for that stream's gradient.
  std::map<StageTransfer, Tensor> lent_;
  std::map<StageTransfer, Pending> pending_;
};

}  // namespace turnout
