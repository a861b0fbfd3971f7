#pragma once

#include "comm/communicator.h"
#include "model/model.h"
#include "train/engine/token_batch.h"

namespace turnout {

/// Carries the stream to the next stage of a pipeline, and its gradient back. Every receive is
/// started ahead of time, so a transfer needs nothing of a rank that is busy.
class StageLink {
 public:
  /// What one pass has on its way.
  struct Crossing {
    Tensor gradient{};
    Pending sending{}, receiving{};
  };

  StageLink(Context& context, Communicator& comm, const Layout& layout, Index rank, Index hidden);

  /// Each chunk must take the micro-batches in order.
  void begin(std::span<const TokenBatch> batches);
  /// Returns when what an `enter` or `leave` action needs is there.
  void await(const Action& action, Crossing& crossing);
  void run(const Action& action, const PassState& state, Crossing& crossing);
  void finish() { outbox_.pending.wait(); }

  Index peak_bytes() const { return arena_.peak_bytes(); }
  void poison() { arena_.poison(); }

 private:
  struct Mailbox {
    Tensor room{};
    Pending pending{};
  };

  void expect_input(Index microbatch, Index chunk);
  /// A transfer across the cut that follows `part`.
  Pending start(Channel channel, Index part, bool sends, const Tensor& data, Index microbatch);

  Context& context_;
  Communicator& comm_;
  Mesh mesh_;
  Index rank_, stage_, stages_, hidden_;
  std::span<const TokenBatch> batches_;
  Arena arena_;
  std::vector<Mailbox> inboxes_;  // By chunk.
  Mailbox outbox_;                // For gradients, so that their pass can end.
};

}  // namespace turnout
