// An engine's memory and state. execute.cpp runs its schedules.

#include "runtime/engine.h"

#include <algorithm>
#include <numeric>

#include "comm/collectives.h"
#include "nn/moe/router_layer.h"
#include "ops/elementwise.h"
#include "ops/rotary.h"

namespace turnout {
namespace {

const Parameters& placed(Parameters& parameters, const Layout& layout, Index rank) {
  parameters.place(layout, rank);
  return parameters;
}

}  // namespace

Index MemorySizes::buffers() const {
  return std::accumulate(fsdp.begin(), fsdp.end(), workspace + pipeline_p2p);
}

bool MemorySizes::is_within(const MemorySizes& reserved) const {
  return state <= reserved.state && saved <= reserved.saved && transient <= reserved.transient &&
         workspace <= reserved.workspace && pipeline_p2p <= reserved.pipeline_p2p &&
         std::ranges::equal(fsdp, reserved.fsdp, std::less_equal{});
}

ModelGraph graph_of(const Model& model, const EngineOptions& options, const Parameters& placed) {
  ModelGraph graph = model.graph();
  graph.pipeline = options.layout.pipeline;
  graph.remat = options.remat;
  placed.describe(graph);
  return graph;
}

Engine::Engine(const ModelSpec& spec, const EngineOptions& options, Communicator& comm,
               const ArenaSizes& reserved, const LivePasses& passes)
    : Engine(spec, options, &comm, comm.rank(), reserved) {
  for (Index i = 0; i < passes.in_flight; ++i) add_slot();
  for (Index i = 0; i < passes.working; ++i)
    idle_transients_.push_back(new_arenas(&MemorySizes::transient));
}

Engine::Engine(const ModelSpec& spec, const EngineOptions& options, Index rank)
    : Engine(spec, options, nullptr, rank, {}) {}

Engine::Engine(const ModelSpec& spec, const EngineOptions& options, Communicator* comm, Index rank,
               const ArenaSizes& reserved)
    : spec_(spec),
      options_(options),
      reserved_(reserved),
      comm_(comm != nullptr ? *comm : alone_),
      context_(options.backend, options.threads, comm != nullptr ? Mode::real : Mode::dry_run),
      host_context_(
          cpu_context(options.threads, context_.is_dry_run() ? Mode::dry_run : Mode::real)),
      state_(context_.new_arena()),
      host_state_(host_context_.new_arena()),
      model_(parameters_, spec),
      graph_(graph_of(model_, options, placed(parameters_, layout(), rank))),
      group_{layout().mesh.group(rank, {Axis::expert}), layout().mesh.index(rank, Axis::expert),
             layout().dispatcher},
      context_group_(comm_, layout(), rank),
      sharing_(context_, host_context_, comm_, parameters_, spec.moe, layout(),
               {options.purpose == Purpose::train ? layout().expert_copies : 0,
                options.expert_copy_cost, options.precision}),
      readback_(context_),
      pipeline_p2p_(context_, comm_, layout(), rank, spec.hidden, reserved.pipeline_p2p) {
  const auto set_up = [&](Context& context, Arena& state, const MemorySizes& sizes, bool is_host) {
    state.reserve(sizes.state);
    context.workspace().reserve(sizes.workspace);
    parameters_.allocate(context.backend(), state, options.precision,
                         options.purpose == Purpose::train, is_host);
    optimizer_.add(context, state, parameters_, options.moments);
    fsdp_.emplace_back(context, comm_, parameters_, layout().mesh, sizes.fsdp);
  };
  set_up(context_, state_, reserved, false);
  if (layout().experts_on_host) set_up(host_context_, host_state_, reserved.host, true);
  sharing_.allocate(state_, host_state_);
  group_.copies = sharing_.copies();
  route_counts_ = state_.allocate("route counts", DType::i64, {spec.blocks(), spec.moe.experts});
  if (comm != nullptr) set_route_counts(std::vector<Index>(route_counts_.elements()));
  for (const RopeSpec& rope : model_.ropes()) {
    rotary_tables_.push_back(
        state_.allocate("rotary table", DType::f32, {options.positions, rope.dim()}));
    fill_rotary_table(context_, rope.frequencies(), static_cast<float>(rope.amplitude),
                      rotary_tables_.back());
  }
  if (options.purpose != Purpose::generate) return;
  const CacheSize size{options.positions, options.prefill_chunk};
  cache_.emplace(state_, model_.cached(size), size, options.cache_slots, options.precision);
}

void Engine::connect(PeerAccess access) {
  if (comm_.ranks() == 1 || !context_.backend().has_peer_groups()) return;
  const std::vector<Index> fsdp_peers = fsdp_.front().peers(), neighbours = pipeline_p2p_.peers();
  const std::vector<Index> none;
  const bool trains = options_.purpose == Purpose::train;
  std::vector<Index> expert_ranks = graph_.expert_parallel_layers.empty() ? none : group_.ranks;
  std::erase(expert_ranks, comm_.rank());
  device_link_.emplace(
      comm_, context_.backend(),
      ChannelPeers{{Channel::tokens, expert_ranks},
                   {Channel::expert_copies, sharing_.uses_device_link() ? expert_ranks : none},
                   {Channel::context, context_group_.peers()},
                   {Channel::weights, fsdp_peers},
                   {Channel::gradients, trains ? fsdp_peers : none},
                   {Channel::forward, neighbours},
                   {Channel::backward, trains ? neighbours : none}},
      access);
}

Schedule Engine::schedule(Purpose purpose, Index microbatches) const {
  return schedule_of(layout().stage_of(parameters_.rank()), purpose, microbatches);
}

Schedule Engine::schedule_of(Index stage, Purpose purpose, Index microbatches) const {
  return purpose == Purpose::train ? training_schedule(graph_, stage, microbatches)
                                   : forward_schedule(graph_, stage, microbatches);
}

void Engine::sync_weights() {
  for (const Parameter& parameter : parameters_.all()) {
    if (parameter.master.dtype() == parameter.value.dtype()) continue;
    copy(context_of(parameter), parameter.master, parameter.owned_part(parameter.value));
  }
  for (Fsdp& fsdp : fsdp_) fsdp.all_gather_updated(Fsdp::Which::all);
}

void Engine::update(const AdamWStep& step) {
  const Timeline::Mark start = mark_time();
  optimizer_.update(step);
  if (start) comm_.timeline()->add("compute", "update", start, mark_time());
  for (Fsdp& fsdp : fsdp_) fsdp.all_gather_updated(Fsdp::Which::unfrozen);
}

void Engine::await_weights() {
  for (Fsdp& fsdp : fsdp_) fsdp.await_updated();
}

Index Engine::update_bytes() const {
  Index bytes = 0;
  for (const Fsdp& fsdp : fsdp_) bytes += fsdp.updated_bytes();
  return bytes;
}

// Returns null unless the run is traced.
Timeline::Mark Engine::mark_time() {
  return comm_.timeline() != nullptr ? context_.backend().stream().record(Timing::on) : nullptr;
}

void Engine::set_route_counts(std::vector<Index> counts) {
  host_route_counts_ = std::move(counts);
  context_.backend().upload({host_route_counts_.data(), DType::i64, route_counts_.shape()},
                            route_counts_);
}

void Engine::update_router_biases(double rate) {
  update_balancing_biases(context_, parameters_, route_counts_, static_cast<float>(rate));
}

void Engine::set_guard(MemoryGuard guard) {
  guard_.emplace(std::move(guard));
  group_.admits = [this](Index layer, const TokenLoad& load) { return admits_tokens(layer, load); };
}

Index Engine::oom_bytes() {
  if (!guard_) return 0;
  return static_cast<Index>(std::ranges::max(
      all_gather_values(comm_, static_cast<double>(guard_->needed()), "comparing memory")));
}

ArenaSizes Engine::arena_sizes() {
  ArenaSizes sizes{{.state = state_.peak_bytes(),
                    .workspace = context_.workspace().peak_bytes(),
                    .pipeline_p2p = pipeline_p2p_.peak_bytes(),
                    .fsdp = fsdp_.front().peak_bytes()}};
  if (layout().experts_on_host) {
    sizes.host = {.state = host_state_.peak_bytes(),
                  .workspace = host_context_.workspace().peak_bytes(),
                  .fsdp = fsdp_.back().peak_bytes()};
  }
  const auto raise = [&](Index MemorySizes::* size, const PassArenas& arenas) {
    sizes.*size = std::max(sizes.*size, arenas.device.peak_bytes());
    sizes.host.*size = std::max(sizes.host.*size, arenas.host.peak_bytes());
  };
  for (const Slot& slot : slots_) {
    raise(&MemorySizes::saved, slot.saved);
    sizes.pinned = std::max(sizes.pinned, slot.pinned.peak_bytes());
  }
  for (const PassArenas& arenas : idle_transients_) raise(&MemorySizes::transient, arenas);
  return sizes;
}

// Pinned arenas are left out, because a queued copy may still read what they have freed.
void Engine::poison() {
  poisoned_ = true;
  for (Slot& slot : slots_) slot.saved.device.poison();
  for (PassArenas& arenas : idle_transients_) arenas.device.poison();
  context_.workspace().poison();
  host_context_.workspace().poison();
  for (Fsdp& fsdp : fsdp_) fsdp.poison();
  pipeline_p2p_.poison();
}

}  // namespace turnout
