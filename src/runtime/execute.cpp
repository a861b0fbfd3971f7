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

// They get that one of the reserved sizes, if any.
Engine::PassArenas Engine::new_arenas(Index MemorySizes::* size) {
  PassArenas arenas{context_.new_arena(), context_.new_pinned_arena()};
  if (size == nullptr) return arenas;
  arenas.device.reserve(reserved_.*size);
  arenas.host.reserve(reserved_.host.*size);
  if (poisoned_) arenas.device.poison();
  return arenas;
}

Engine::Slot& Engine::add_slot() {
  Slot& slot = slots_.emplace_back(
      Slot{new_arenas(&MemorySizes::saved), context_.new_pinned_arena(), new_arenas()});
  slot.pinned.reserve(reserved_.pinned);
  return slot;
}

void Engine::upload(const TokenBatch& batch, Slot& slot) {
  if (!context_group_.splits()) {
    slot.batch = upload_batch(context_, slot.saved.device, batch, spec_);
    return;
  }
  auto [own, split] = context_group_.cut(context_, slot.saved.device, batch);
  slot.batch = upload_batch(context_, slot.saved.device, own, spec_);
  slot.batch.split = &slot.split.emplace(std::move(split));
}

Engine::Slot& Engine::begin_pass(const TokenBatch& batch, Index microbatch, Purpose purpose,
                                 const StepInputs& inputs) {
  const auto idle = std::ranges::find_if(slots_, [](const Slot& slot) { return !slot.state; });
  Slot& slot = idle != slots_.end() ? *idle : add_slot();
  upload(batch, slot);
  slot.outputs.microbatch = microbatch;
  // The router's random numbers are indexed by token. A step's micro-batches have equal room, so
  // this index is the same under every layout.
  const Index first_token = purpose == Purpose::train
                                ? layout().microbatch_of(parameters_.rank(), microbatch) *
                                      std::max(batch.room, std::ssize(batch.tokens))
                                : 0;
  context_.set_decoding(batch.is_decoding);
  host_context_.set_decoding(batch.is_decoding);
  const Pass pass{
      .context = context_,
      .parameters = parameters_,
      .purpose = purpose,
      .precision = options_.precision,
      .batch = slot.batch,
      .loss_weights = inputs.weights,
      .cache = cache_ ? &cache_->begin_pass(context_, slot.saved.device, batch) : nullptr,
      .rotary_tables = rotary_tables_,
      .routing = {{inputs.seed, inputs.step, 0, first_token},
                  options_.sequence_length > 0 ? options_.sequence_length : options_.positions,
                  route_counts_},
      .remat = options_.remat,
      .expert_group = group_,
      .outgoing = outgoing_,
      .outputs = slot.outputs,
      .persistent = slot.saved.device,
      .saved = purpose == Purpose::train ? slot.saved.device : slot.transient.device,
      .transient = slot.transient.device,
      .pinned = slot.pinned,
      .host = layout().experts_on_host
                  ? std::optional<HostSide>({host_context_, slot.saved.host, slot.transient.host})
                  : std::nullopt};
  slot.state.emplace(pass);
  return slot;
}

void Engine::set_working(Slot& slot, bool is_working) {
  if (std::exchange(slot.is_working, is_working) == is_working) return;
  if (!is_working) {
    slot.transient.clear();
    idle_transients_.push_back(std::exchange(slot.transient, new_arenas()));
  } else if (idle_transients_.empty()) {
    slot.transient = new_arenas(&MemorySizes::transient);
  } else {
    slot.transient = std::move(idle_transients_.back());
    idle_transients_.pop_back();
  }
}

// If one rank has no room, no rank of its group may send.
bool Engine::admits_tokens(Index layer, const TokenLoad& load) {
  std::vector<Index> refusals(group_.ranks.size());
  refusals[group_.position] = guard_->admits(layer, load) ? 0 : 1;
  const Tensor all(refusals.data(), DType::i64, {std::ssize(refusals), 1});
  Exchange votes{fmt::format("checking memory for layer {}", layer), Channel::tokens};
  for (Index i = 0; i < all.size(0); ++i) {
    votes.sends.push_back({group_.ranks[i], all[group_.position]});
    votes.receives.push_back({group_.ranks[i], all[i]});
  }
  comm_.run(votes);
  return std::ranges::count(refusals, 1) == 0;
}

void Engine::run(const Action& action, Slot& slot) {
  PassState& state = slot.state.value();
  if (action.all_to_all().waits) {
    for (Pending& pending : slot.tokens) pending.wait();
    slot.tokens.clear();
  }
  for (Fsdp& fsdp : fsdp_) fsdp.prepare(action);
  sharing_.before(action);

  const Timeline::Mark start = mark_time();
  model_.run(action, state);
  pipeline_p2p_.run(action, state.pass);
  if (start) comm_.timeline()->add("compute", with_microbatch(action), start, mark_time());

  if (!outgoing_.empty()) {
    outgoing_.name = "all-to-all after " + with_microbatch(action);
    outgoing_.channel = Channel::tokens;
    slot.tokens.push_back(comm_.start(std::exchange(outgoing_, {})));
  }
  sharing_.after(action);
  for (Fsdp& fsdp : fsdp_) fsdp.reduce_scatter_shards(action);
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
                     const StepInputs& inputs, FunctionRef<void(const PassOutputs&)> on_done) {
  const Index chunks = layout().pipeline.chunks;
  const std::vector<Ending> endings = endings_of(schedule, chunks);
  std::vector<Slot*> slot_of(batches.size() * chunks);
  const TransferSteps transfers = transfers_of(schedule, purpose, std::ssize(batches));
  if (purpose == Purpose::train) sharing_.begin_step(host_route_counts_, std::ssize(batches));
  std::vector<Index> own_tokens;
  for (const TokenBatch& batch : batches)
    own_tokens.push_back(context_group_.slice_of(batch).count);
  pipeline_p2p_.begin(std::move(own_tokens));
  pipeline_p2p_.take(transfers[0]);
  for (std::size_t i = 0; i < schedule.size(); ++i) {
    const Action& action = schedule[i];
    for (Fsdp& fsdp : fsdp_) {
      if (action.phase == Phase::all_gather) fsdp.all_gather(action.node);
      if (action.phase == Phase::reduce_scatter) fsdp.reduce_scatter_replicas(action.node);
    }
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
    if (slot->split)
      context_group_.publish_once(context_, slot->batch.size() * spec_.moe.top_k, slot->outputs);
    on_done(std::exchange(slot->outputs, {}));
    slot->state.reset();
    slot->saved.clear();
    slot->pinned.clear();
  }
  await_weights();
  if (purpose != Purpose::train) return;
  for (Fsdp& fsdp : fsdp_) fsdp.finish_gradients();
  sharing_.end_step();
}

}  // namespace turnout
