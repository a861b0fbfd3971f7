// The executor. Nodes only describe their messages: it starts them, and waits where they are
// needed.

#include <fmt/format.h>

#include <algorithm>

#include "train/engine/engine.h"

namespace turnout {
namespace {

// Kernels only read a micro-batch, so on the CPU it can stay where it is.
MicroBatch view_of(const TokenBatch& batch, Device device) {
  const auto view = [device](const std::vector<Index>& values) {
    return Tensor(const_cast<Index*>(values.data()), DType::i64, {std::ssize(values)}, device);
  };
  MicroBatch viewed{view(batch.tokens),
                    view(batch.targets),
                    view(batch.positions),
                    {view(batch.document_offsets), batch.longest_document}};
  for (const TokenBatch::Shifted& shifted : batch.ahead) {
    viewed.ahead.push_back({view(shifted.tokens), view(shifted.targets), view(shifted.mask)});
  }
  return viewed;
}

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

Engine::Slot& Engine::begin_pass(const TokenBatch& batch, Index microbatch, Purpose purpose,
                                 const StepInputs& inputs) {
  const auto idle = std::ranges::find_if(slots_, [](const Slot& slot) { return !slot.state; });
  Slot& slot = idle != slots_.end()
                   ? *idle
                   : slots_.emplace_back(
                         Slot{new_arena(reserved_.saved), Arena(host_memory(), Mode::dry_run)});
  slot.batch = view_of(batch, Device::cpu);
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
      .routing = {{inputs.seed, inputs.step, 0, first_token}, options_.positions, route_counts_},
      .remat = options_.remat,
      .expert_group = group_,
      .outgoing = outgoing_,
      .saved = purpose == Purpose::train ? slot.saved : slot.transient,
      .transient = slot.transient};
  slot.state.emplace(PassState{pass, slot.saved});
  return slot;
}

void Engine::set_working(Slot& slot, bool is_working) {
  if (std::exchange(slot.is_working, is_working) == is_working) return;
  if (!is_working) {
    slot.transient.clear();
    idle_transients_.push_back(std::exchange(slot.transient, Arena(host_memory(), Mode::dry_run)));
  } else if (idle_transients_.empty()) {
    slot.transient = new_arena(reserved_.transient);
  } else {
    slot.transient = std::move(idle_transients_.back());
    idle_transients_.pop_back();
  }
}

// If one rank has no room, no rank of its group may send.
void Engine::admit_tokens(Index layer, TokenExchange& exchange) {
  std::vector<Index> refusals(group_.ranks.size());
  refusals[group_.position] = guard_->admits(layer, exchange.load()) ? 0 : 1;
  const Tensor all(refusals.data(), DType::i64, {std::ssize(refusals), 1});
  Exchange votes{fmt::format("checking memory for layer {}", layer), Channel::tokens};
  for (Index i = 0; i < all.size(0); ++i) {
    votes.sends.push_back({group_.ranks[i], all[group_.position]});
    votes.receives.push_back({group_.ranks[i], all[i]});
  }
  comm_.run(votes);
  if (std::ranges::count(refusals, 1) > 0) exchange.cancel();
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
  stage_link_.await(action, slot.crossing);
  weight_traffic_.lend(action);

  const double start = now();
  model_.run(action, state);
  stage_link_.run(action, state, slot.crossing);
  if (Timeline* timeline = comm_.timeline()) {
    timeline->add("compute", with_microbatch(action), start);
  }

  if (!outgoing_.empty()) {
    outgoing_.name = "exchange after " + with_microbatch(action);
    outgoing_.channel = Channel::tokens;
    slot.tokens.push_back(comm_.start(std::exchange(outgoing_, {})));
  }
  weight_traffic_.scatter(action);
}

void Engine::execute(const Schedule& schedule, std::span<const TokenBatch> batches, Purpose purpose,
                     const StepInputs& inputs, FunctionRef<void(const PassState&)> on_done) {
  const Index chunks = layout().pipeline.chunks;
  const std::vector<Ending> endings = endings_of(schedule, chunks);
  std::vector<Slot*> slot_of(batches.size() * chunks);
  stage_link_.begin(batches);
  for (std::size_t i = 0; i < schedule.size(); ++i) {
    const Action& action = schedule[i];
    if (action.phase == Phase::gather) weight_traffic_.gather(action.site);
    if (action.phase == Phase::reduce) weight_traffic_.reduce(action.site);
    if (!action.belongs_to_pass()) continue;

    Slot*& slot = slot_of.at(action.microbatch * chunks + action.chunk);
    if (slot == nullptr) {
      slot = &begin_pass(batches[action.microbatch], action.microbatch, purpose, inputs);
    }
    set_working(*slot, true);
    run(action, *slot);
    if (endings[i] != Ending::nothing) set_working(*slot, false);
    if (endings[i] != Ending::pass) continue;
    on_done(slot->state.value());
    slot->crossing.sending.wait();
    slot->state.reset();
    slot->saved.clear();
  }
  stage_link_.finish();
  if (purpose == Purpose::train) weight_traffic_.finish_gradients();
}

}  // namespace turnout
