// The executor. Nodes only describe their messages: it starts them, and waits where they are
// needed.

#include <fmt/format.h>

#include <algorithm>

#include "runtime/engine.h"
#include "runtime/micro_batch.h"

namespace turnout {
namespace {

std::string with_microbatch(const Action& action) {
  return fmt::format("{}, micro-batch {}", name_of(action), action.microbatch);
}

}  // namespace

Arena Engine::new_arena(Index bytes) {
  Arena arena = context_.new_arena();
  arena.reserve(bytes);
  if (poisoned_) arena.poison();
  return arena;
}

Engine::Slot& Engine::add_slot() {
  Slot& slot = slots_.emplace_back(
      Slot{new_arena(reserved_.saved), context_.new_pinned_arena(), context_.new_arena()});
  slot.pinned.reserve(reserved_.pinned);
  return slot;
}

Engine::Slot& Engine::begin_pass(const TokenBatch& batch, Index microbatch, Purpose purpose,
                                 const StepInputs& inputs) {
  const auto idle = std::ranges::find_if(slots_, [](const Slot& slot) { return !slot.state; });
  Slot& slot = idle != slots_.end() ? *idle : add_slot();
  slot.batch = upload_batch(context_, slot.saved, batch, config_);
  // A step's micro-batches have equal room, so this is the same under every layout.
  const Index first_token = purpose == Purpose::train
                                ? layout().microbatch_of(parameters_.rank(), microbatch) *
                                      std::max(batch.room, slot.batch.size())
                                : cache_.length;
  const Pass pass{
      .context = context_,
      .parameters = parameters_,
      .purpose = purpose,
      .precision = options_.precision,
      .batch = slot.batch,
      .loss_weights = inputs.weights,
      .cache = purpose == Purpose::generate ? &cache_ : nullptr,
      .rotary_table = rotary_table_,
      .routing = {{inputs.seed, inputs.step, 0, first_token},
                  options_.sequence_length > 0 ? options_.sequence_length : options_.positions,
                  route_counts_},
      .remat = options_.remat,
      .expert_group = group_,
      .outgoing = outgoing_,
      .saved = purpose == Purpose::train ? slot.saved : slot.transient,
      .transient = slot.transient,
      .pinned = slot.pinned};
  slot.state.emplace(PassState{pass, slot.saved});
  return slot;
}

void Engine::set_working(Slot& slot, bool is_working) {
  if (std::exchange(slot.is_working, is_working) == is_working) return;
  if (!is_working) {
    slot.transient.clear();
    idle_transients_.push_back(std::exchange(slot.transient, context_.new_arena()));
  } else if (idle_transients_.empty()) {
    slot.transient = new_arena(reserved_.transient);
  } else {
    slot.transient = std::move(idle_transients_.back());
    idle_transients_.pop_back();
  }
}

// If one rank has no room, no rank of its group may send.
void Engine::admit_tokens(Index layer, TokenDispatcher& exchange) {
  std::vector<Index> refusals(group_.ranks.size());
  refusals[group_.position] = guard_->admits(layer, exchange.load()) ? 0 : 1;
  const Tensor all(refusals.data(), DType::i64, {std::ssize(refusals), 1});
  Exchange votes{fmt::format("checking memory for layer {}", layer), Channel::tokens};
  for (Index i = 0; i < all.size(0); ++i) {
    votes.sends.push_back({group_.ranks[i], all[group_.position]});
    votes.receives.push_back({group_.ranks[i], all[i]});
  }
  comm_.run(votes);
  if (std::ranges::count(refusals, 1) > 0) exchange.cancel(context_);
}

void Engine::run(const Action& action, Slot& slot) {
  PassState& state = slot.state.value();
  if (awaits_tokens(action)) {
    for (Pending& pending : slot.tokens) pending.wait();
    slot.tokens.clear();
  }
  if (guard_ && action.site.node == Node::dispatch && action.phase != Phase::backward_input) {
    auto& exchange = state.blocks[action.site.layer].feed_forward.experts.exchange;
    if (exchange) admit_tokens(action.site.layer, *exchange);
  }
  fsdp_.lend(action);

  const Timeline::Mark start = mark_time();
  model_.run(action, state);
  pipeline_p2p_.run(action, state);
  if (start) comm_.timeline()->add("compute", with_microbatch(action), start, mark_time());

  if (!outgoing_.empty()) {
    outgoing_.name = "exchange after " + with_microbatch(action);
    outgoing_.channel = Channel::tokens;
    slot.tokens.push_back(comm_.start(std::exchange(outgoing_, {})));
  }
  fsdp_.scatter(action);
}

TransferSteps Engine::transfers_of(const Schedule& schedule, Purpose purpose, Index microbatches) {
  const Pipeline& pipeline = layout().pipeline;
  const Index stage = layout().stage_of(parameters_.rank());
  if (!device_link_ || pipeline.stages == 1) {
    return eager_transfers(schedule, pipeline, stage, microbatches);
  }
  TransferSteps& paired = paired_transfers_[{purpose, microbatches}];
  if (!paired.empty()) return paired;
  std::vector<Schedule> all;
  all.reserve(pipeline.stages);
  for (Index each = 0; each < pipeline.stages; ++each) {
    all.push_back(schedule_of(each, purpose, microbatches));
  }
  expect(all[stage] == schedule);
  return paired = paired_transfers(all, pipeline, stage, microbatches);
}

void Engine::execute(const Schedule& schedule, std::span<const TokenBatch> batches, Purpose purpose,
                     const StepInputs& inputs, FunctionRef<void(const PassState&)> on_done) {
  const Index chunks = layout().pipeline.chunks;
  const std::vector<Ending> endings = endings_of(schedule, chunks);
  std::vector<Slot*> slot_of(batches.size() * chunks);
  const TransferSteps transfers = transfers_of(schedule, purpose, std::ssize(batches));
  pipeline_p2p_.begin(batches);
  pipeline_p2p_.take(transfers[0]);
  for (std::size_t i = 0; i < schedule.size(); ++i) {
    const Action& action = schedule[i];
    if (action.phase == Phase::gather) fsdp_.gather(action.site);
    if (action.phase == Phase::reduce) fsdp_.reduce(action.site);
    if (!action.belongs_to_pass()) {
      pipeline_p2p_.take(transfers[i + 1]);
      continue;
    }

    Slot*& slot = slot_of.at(action.microbatch * chunks + action.chunk);
    if (slot == nullptr) {
      slot = &begin_pass(batches[action.microbatch], action.microbatch, purpose, inputs);
    }
    set_working(*slot, true);
    run(action, *slot);
    pipeline_p2p_.take(transfers[i + 1]);
    if (endings[i] != Ending::nothing) set_working(*slot, false);
    if (endings[i] != Ending::pass) continue;
    on_done(slot->state.value());
    slot->state.reset();
    slot->saved.clear();
    slot->pinned.clear();
  }
  if (purpose == Purpose::train) fsdp_.finish_gradients();
}

}  // namespace turnout
