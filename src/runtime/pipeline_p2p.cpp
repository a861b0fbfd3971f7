#include "runtime/pipeline_p2p.h"

#include <fmt/format.h>

#include <algorithm>

#include "ops/elementwise.h"

namespace turnout {

PipelineP2p::PipelineP2p(Context& context, Communicator& comm, const Layout& layout, Index rank,
                         Index hidden, Index reserved_bytes)
    : context_(context),
      comm_(comm),
      mesh_(layout.mesh),
      rank_(rank),
      stage_(layout.stage_of(rank)),
      stages_(layout.pipeline.stages),
      hidden_(hidden),
      arena_(context.new_arena()),
      inboxes_(layout.pipeline.chunks) {
  arena_.reserve(reserved_bytes);
}

std::vector<Index> PipelineP2p::peers() const {
  if (stages_ == 1) return {};
  if (stages_ == 2) return {rank_at(stage_ + 1)};
  return {rank_at(stage_ + 1), rank_at(stage_ + stages_ - 1)};
}

void PipelineP2p::begin(std::vector<Index> tokens) {
  tokens_ = std::move(tokens);
  arena_.clear();
  lent_.clear();
  const Shape shape{std::ranges::max(tokens_), hidden_};
  const Index first_chunk = stage_ == 0 ? 1 : 0;
  if (first_chunk == std::ssize(inboxes_)) return;
  outbox_ = arena_.allocate("pipeline outbox", DType::f32, shape);
  for (Index chunk = first_chunk; chunk < std::ssize(inboxes_); ++chunk) {
    inboxes_[chunk] = arena_.allocate("pipeline inbox", DType::f32, shape);
  }
}

void PipelineP2p::run(const Action& action, const Pass& pass) {
  const Tensor& residual = pass.residual;
  const Index part = action.chunk * stages_ + stage_;
  const StageTransfer gradient{false, part, action.microbatch};
  if (action.is(Phase::forward, kPipelineReceive)) {
    copy(context_, inboxes_[action.chunk].slice(0, 0, residual.size(0)), residual);
  } else if (action.is(Phase::forward, kPipelineSend)) {
    lent_[{true, part, action.microbatch}] = residual;
    if (pass.purpose != Purpose::train) return;
    lent_[gradient] = pass.persistent.allocate("pipeline gradient", DType::f32, residual.shape());
  } else if (action.node.is(kPipelineSend)) {
    copy(context_, lent_.at(gradient), residual);
  } else if (action.node.is(kPipelineReceive)) {
    copy(context_, residual, outbox_.slice(0, 0, residual.size(0)));
  }
}

Tensor PipelineP2p::buffer_of(const TransferStep& step) const {
  const auto [is_forward, part, microbatch] = step.transfer;
  const bool is_before_cut = is_forward == (step.kind == TransferStep::Kind::send);
  if (is_before_cut) return lent_.at(step.transfer);
  const Tensor& room = is_forward ? inboxes_[(part + 1) / stages_] : outbox_;
  return room.slice(0, 0, tokens_[microbatch]);
}

void PipelineP2p::take(std::span<const TransferStep> steps) {
  if (context_.is_dry_run()) return;
  for (const TransferStep& step : steps) {
    const auto [is_forward, part, microbatch] = step.transfer;
    if (step.kind == TransferStep::Kind::wait) {
      pending_.at(step.transfer).wait();
      pending_.erase(step.transfer);
      continue;
    }
    const bool sends = step.kind == TransferStep::Kind::send;
    Exchange exchange{fmt::format("{} of micro-batch {} between stages",
                                  is_forward ? "activations" : "gradient", microbatch),
                      is_forward ? Channel::forward : Channel::backward, part / stages_};
    (sends ? exchange.sends : exchange.receives)
        .push_back({rank_at(part + (is_forward == sends ? 1 : 0)), buffer_of(step)});
    pending_[step.transfer] = comm_.start(exchange);
  }
}

}  // namespace turnout
