#include "train/engine/stage_link.h"

#include <fmt/format.h>

#include <algorithm>

#include "ops/elementwise.h"

namespace turnout {

StageLink::StageLink(Context& context, Communicator& comm, const Layout& layout, Index rank,
                     Index hidden)
    : context_(context),
      comm_(comm),
      mesh_(layout.mesh),
      rank_(rank),
      stage_(layout.stage_of(rank)),
      stages_(layout.pipeline.stages),
      hidden_(hidden),
      arena_(context.new_arena()),
      inboxes_(layout.pipeline.chunks) {}

Pending StageLink::start(Channel channel, Index part, bool sends, const Tensor& data,
                         Index microbatch) {
  if (context_.is_dry_run()) return {};
  const bool is_forward = channel == Channel::forward;
  const Index peer = mesh_.moved(rank_, Axis::stage, (part + (is_forward == sends)) % stages_);
  Exchange exchange{fmt::format("{} of micro-batch {} between stages",
                                is_forward ? "activations" : "gradient", microbatch),
                    channel, part / stages_};
  (sends ? exchange.sends : exchange.receives).push_back({peer, data});
  return comm_.start(exchange);
}

void StageLink::begin(std::span<const TokenBatch> batches) {
  batches_ = batches;
  arena_.clear();
  Index tokens = 0;
  for (const TokenBatch& batch : batches) tokens = std::max(tokens, std::ssize(batch.tokens));
  const Index first_chunk = stage_ == 0 ? 1 : 0;
  if (first_chunk == std::ssize(inboxes_)) return;
  outbox_.room = arena_.allocate("pipeline outbox", DType::f32, {tokens, hidden_});
  for (Index chunk = first_chunk; chunk < std::ssize(inboxes_); ++chunk) {
    inboxes_[chunk].room = arena_.allocate("pipeline inbox", DType::f32, {tokens, hidden_});
    expect_input(0, chunk);
  }
}

void StageLink::expect_input(Index microbatch, Index chunk) {
  if (microbatch == std::ssize(batches_)) return;
  const Tensor rows = inboxes_[chunk].room.slice(0, 0, std::ssize(batches_[microbatch].tokens));
  inboxes_[chunk].pending =
      start(Channel::forward, chunk * stages_ + stage_ - 1, false, rows, microbatch);
}

void StageLink::await(const Action& action, Crossing& crossing) {
  if (action.site.node == Node::enter) {
    (action.phase == Phase::forward ? inboxes_[action.chunk] : outbox_).pending.wait();
  } else if (action.is(Phase::backward_input, Node::leave)) {
    crossing.sending.wait();
    crossing.receiving.wait();
  }
}

void StageLink::run(const Action& action, const PassState& state, Crossing& crossing) {
  const Tensor& stream = state.pass.stream;
  const Index part = action.chunk * stages_ + stage_;
  if (action.is(Phase::forward, Node::enter)) {
    copy(context_, inboxes_[action.chunk].room.slice(0, 0, stream.size(0)), stream);
    expect_input(action.microbatch + 1, action.chunk);
  } else if (action.is(Phase::forward, Node::leave)) {
    if (state.pass.purpose == Purpose::train) {
      crossing.gradient = state.lasting.allocate("pipeline gradient", DType::f32, stream.shape());
      crossing.receiving =
          start(Channel::backward, part, false, crossing.gradient, action.microbatch);
    }
    crossing.sending = start(Channel::forward, part, true, stream, action.microbatch);
  } else if (action.site.node == Node::leave) {
    copy(context_, crossing.gradient, stream);
  } else if (action.site.node == Node::enter) {
    const Tensor rows = outbox_.room.slice(0, 0, stream.size(0));
    copy(context_, stream, rows);
    outbox_.pending = start(Channel::backward, part - 1, true, rows, action.microbatch);
  }
}

}  // namespace turnout
