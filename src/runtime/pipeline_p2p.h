#pragma once

#include "comm/communicator.h"
#include "nn/pass.h"
#include "schedule/transfer_order.h"

namespace turnout {

/// A pipeline's point-to-point transfers: the residual stream, f32 [tokens, hidden], to the next
/// stage, and its gradient back.
class PipelineP2p {
 public:
  PipelineP2p(Context& context, Communicator& comm, const Layout& layout, Index rank, Index hidden,
              Index reserved_bytes);

  /// The ranks before and after this one; none without a pipeline.
  std::vector<Index> peers() const;

  /// Each chunk must take the micro-batches in order. `tokens` has this rank's count in each.
  void begin(std::vector<Index> tokens);
  /// At a send or receive node, copies the residual stream from or to its transfer's buffer.
  void run(const Action& action, const Pass& pass);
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
  std::vector<Index> tokens_;
  Arena arena_;
  std::vector<Tensor> inboxes_;  // By chunk.
  Tensor outbox_;                // A gradient is sent from here, so that its pass can end.
  /// A pass's own buffers at its send node: its residual stream, and room for that one's gradient.
  std::map<StageTransfer, Tensor> lent_;
  std::map<StageTransfer, Pending> pending_;
};

}  // namespace turnout
