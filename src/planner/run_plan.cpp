#include "planner/run_plan.h"

#include <algorithm>

#include "core/error.h"
#include "core/plural.h"
#include "nn/moe/expected_load.h"
#include "nn/moe/expert_copies.h"

namespace turnout {
namespace {

bool takes_the_same(const Parameter& a, const Parameter& b) {
  return a.is_f32 == b.is_f32 && a.is_on_host == b.is_on_host && a.code_type == b.code_type &&
         a.quantized == b.quantized && a.is_trained() == b.is_trained() &&
         (a.tied_to == nullptr) == (b.tied_to == nullptr) &&
         (a.value_source == nullptr) == (b.value_source == nullptr) && a.placement == b.placement;
}

// The largest passes of generation: a chunk of prompts and a step of decoding, each with its first
// sequence at the cache's end.
std::vector<TokenBatch> generation_batches(const EngineOptions& options) {
  const Index positions = options.positions;
  TokenBatch prefill, decode;
  decode.is_decoding = true;
  for (Index slot = 0; slot < options.cache_slots; ++slot) {
    const auto add = [&](TokenBatch& batch, Index tokens) {
      batch.add_document(std::vector<Index>(tokens), 0, positions - tokens);
      batch.cache_slots.push_back(slot);
    };
    add(decode, 1);
    const Index room = options.prefill_chunk - std::ssize(prefill.tokens);
    if (room > 0) add(prefill, std::min(room, positions));
  }
  return {prefill, decode};
}

void copy_working_memory(const RankMemory& from, RankMemory& to) {
  to.activations = from.activations;
  to.buffers = from.buffers;
  to.process = from.process;
  to.worst_activations = from.worst_activations;
  to.worst_buffers = from.worst_buffers;
}

}  // namespace

RunPlan::RunPlan(ModelSpec spec, RunShape shape)
    : spec_(std::move(spec)),
      shape_(std::move(shape)),
      model_(parameters_, spec_),
      ranks_(layout().mesh.ranks()),
      host_ranks_(layout().experts_on_host ? ranks_.size() : 0) {
  constexpr Index kMostTokens = Index{1} << 24;
  const EngineOptions& options = shape_.engine;
  require(shape_.microbatch * options.positions <= kMostTokens,
          "a micro-batch of {} of {} tokens is above the limit of {} tokens; lower microbatch",
          plural(shape_.microbatch, "sequence"), options.positions, kMostTokens);
  const std::vector<Index> sequence(options.positions);
  for (Index i = 0; i < shape_.microbatch; ++i) batch_.add_document(sequence, 0);
  batch_.add_mtp_inputs(spec_.mtp_depth);

  parameters_.place(layout(), 0);
  graph_ = graph_of(model_, options, parameters_);
  for (Index stage = 0; stage < layout().pipeline.stages; ++stage) {
    schedules_.push_back(options.purpose == Purpose::train
                             ? training_schedule(graph_, stage, shape_.microbatches)
                             : forward_schedule(graph_, stage, 1));
    live_.push_back(count_live(schedules_.back(), layout().pipeline.chunks));
  }
  add_states();
  add_working_memory();
}

void RunPlan::add_state(const Parameter& parameter, Index times) {
  const bool trains = shape_.engine.purpose == Purpose::train && parameter.is_trained();
  const Index element = size_of(parameter.dtype(shape_.engine.precision));
  // A parameter that is multiplied in bf16 also has an f32 master.
  const Index master =
      parameter.dtype(shape_.engine.precision) == DType::f32 ? 0 : size_of(DType::f32);
  const Index master_and_state = master + Optimizer::state_bytes_per_element(shape_.engine.moments);
  const Range holders = parameter.placement.ranks();
  for (Index rank = holders.first; rank < holders.end(); ++rank) {
    RankMemory& memory = (parameter.is_on_host ? host_ranks_ : ranks_)[rank];
    const Index stored = times * parameter.placement.stored(rank).elements();
    if (parameter.value_source == nullptr) {
      if (parameter.encodes == nullptr) memory.parameters += stored;
      if (!parameter.quantized) memory.weights += stored * element;
    }
    if (!trains) continue;
    memory.gradients += stored * size_of(DType::f32);
    if (parameter.tied_to != nullptr) continue;
    memory.optimizer += times * parameter.placement.owned(rank).count * master_and_state;
  }
}

// Layers repeat, so thousands of ranks need only be visited for a few kinds of tensor.
void RunPlan::add_states() {
  std::vector<std::pair<const Parameter*, Index>> kinds;
  for (const auto* list :
       {&parameters_.all(), &parameters_.tied_uses(), &parameters_.codes_and_scales()}) {
    for (const Parameter& parameter : *list) {
      const auto same = std::find_if(kinds.rbegin(), kinds.rend(), [&](const auto& kind) {
        return takes_the_same(*kind.first, parameter);
      });
      ++(same == kinds.rend() ? kinds.emplace_back(&parameter, 0) : *same).second;
    }
  }
  for (const auto& [parameter, times] : kinds) add_state(*parameter, times);
}

// Ranks of one stage with equally many experts work alike. The first has the largest slices, and
// stands for the rest.
void RunPlan::add_working_memory() {
  std::set<Index> splits;
  for (const Index layer : graph_.expert_parallel_layers)
    splits.insert(parameters_.experts_per_rank(layer));
  std::map<std::vector<Index>, Index> first_alike;
  for (Index rank = 0; rank < std::ssize(ranks_); ++rank) {
    std::vector<Index> traits{layout().stage_of(rank)};
    for (const Index each : splits) {
      traits.push_back(
          tile_of(spec_.moe.experts, each, layout().mesh.index(rank, Axis::expert)).count);
    }
    if (const auto [first, is_new] = first_alike.emplace(traits, rank); !is_new) {
      for (std::vector<RankMemory>* all : {&ranks_, &host_ranks_}) {
        if (!all->empty()) copy_working_memory((*all)[first->second], (*all)[rank]);
      }
      continue;
    }
    Engine engine(spec_, shape_.engine, rank);
    const ArenaSizes balanced = measure(engine, balanced_loads(rank));
    const ArenaSizes worst = splits.empty() ? balanced : measure(engine, loads(rank, worst_load));
    if (rank == 0) first_arenas_ = balanced;
    set_working_memory(ranks_[rank], balanced, worst, rank);
    ranks_[rank].process = shape_.process_bytes;
    if (host_ranks_.empty()) continue;
    set_working_memory(host_ranks_[rank], balanced.host, worst.host, rank);
    host_ranks_[rank].process = shape_.host_process_bytes;
  }
}

void RunPlan::set_working_memory(RankMemory& memory, const MemorySizes& balanced,
                                 const MemorySizes& worst, Index rank) const {
  const Index tables = balanced.state - memory.weights - memory.gradients - memory.optimizer;
  expect(tables >= 0);
  memory.activations = activation_bytes(balanced, rank);
  memory.buffers = balanced.buffers() + tables;
  memory.worst_activations = activation_bytes(worst, rank) - memory.activations;
  memory.worst_buffers = worst.buffers() - balanced.buffers();
}

template <class Estimate>
std::vector<TokenLoad> RunPlan::loads(Index rank, const Estimate& estimate) const {
  const Mesh& mesh = layout().mesh;
  // Under context parallelism, other ranks may have a token more than this one.
  const Index tokens = std::ssize(batch_.tokens), context = layout().context;
  const Index most = ceil_div(tokens, context);
  const Index own =
      std::max<Index>(even_part(tokens, context, layout().context_index(rank)).count, 1);
  std::vector<TokenLoad> by_layer(spec_.blocks());
  for (const Index layer : graph_.expert_parallel_layers) {
    by_layer[layer] =
        estimate(split_with_copies(parameters_, layer, spec_.moe.experts, layout().expert_copies),
                 spec_.moe.router.training, layout().dispatcher, mesh.size(Axis::expert),
                 mesh.index(rank, Axis::expert), most);
    by_layer[layer].sent = ceil_div(by_layer[layer].sent * own, most);
  }
  return by_layer;
}

std::vector<TokenLoad> RunPlan::balanced_loads(Index rank) const {
  return loads(rank, balanced_load);
}

// A pass takes its actions in the same order whatever else is in flight, so one is enough.
ArenaSizes RunPlan::measure(Engine& engine, std::vector<TokenLoad> loads) const {
  engine.assume_loads(std::move(loads));
  const StepInputs inputs{{std::vector<float>(spec_.mtp_depth + 1)}};
  const auto run = [&](Purpose purpose, const TokenBatch& batch) {
    engine.execute(engine.schedule(purpose, 1), {&batch, 1}, purpose, inputs,
                   [](const PassOutputs&) {});
  };
  const Purpose purpose = shape_.engine.purpose;
  if (purpose == Purpose::generate) {
    for (const TokenBatch& batch : generation_batches(shape_.engine)) run(purpose, batch);
  } else {
    run(purpose, batch_);
  }
  if (purpose == Purpose::train) run(Purpose::score, batch_);
  return engine.arena_sizes();
}

Index RunPlan::activation_bytes(const MemorySizes& sizes, Index rank) const {
  const LivePasses& live = live_[layout().stage_of(rank)];
  return live.in_flight * sizes.saved + live.working * sizes.transient;
}

const RankMemory& RunPlan::fullest() const {
  return *std::ranges::max_element(ranks_, {}, &RankMemory::peak);
}

Index RunPlan::host_bytes() const {
  Index most = 0;
  for (const RankMemory& memory : host_ranks_) most = std::max(most, memory.worst_case());
  return most;
}

Index RunPlan::worst_case_bytes() const {
  return std::ranges::max_element(ranks_, {}, &RankMemory::worst_case)->worst_case();
}

ArenaSizes RunPlan::sizes_with(Index rank, std::vector<TokenLoad> loads) const {
  Engine dry_run(spec_, shape_.engine, rank);
  return measure(dry_run, std::move(loads));
}

Index RunPlan::total_bytes(const ArenaSizes& sizes, Index rank) const {
  return sizes.state + activation_bytes(sizes, rank) + sizes.buffers() + ranks_[rank].process;
}

// Bisects how far every layer's load can go from balanced to worst.
ArenaSizes RunPlan::largest_within(Index rank, Index limit) const {
  constexpr Index kSteps = 256;
  const std::vector<TokenLoad> balanced = balanced_loads(rank), worst = loads(rank, worst_load);
  const auto sizes_at = [&](Index step) {
    const auto between = [step](Index low, Index high) {
      return low + (high - low) * step / kSteps;
    };
    std::vector<TokenLoad> mixed(worst.size());
    std::ranges::transform(balanced, worst, mixed.begin(), [&](const auto& low, const auto& high) {
      return TokenLoad{between(low.sent, high.sent), between(low.tokens, high.tokens),
                       between(low.routes, high.routes)};
    });
    return sizes_with(rank, std::move(mixed));
  };
  Index fitting = 0;
  for (Index stride = kSteps; stride > 0 && fitting < kSteps; stride /= 2) {
    if (total_bytes(sizes_at(fitting + stride), rank) <= limit) fitting += stride;
  }
  return sizes_at(fitting);
}

std::unique_ptr<Engine> RunPlan::make_engine(const std::shared_ptr<const RunPlan>& plan,
                                             Communicator& comm, Index memory_limit) {
  const Index rank = comm.rank();
  const bool always_fits = plan->worst_case_bytes() <= memory_limit;
  const ArenaSizes reserved =
      always_fits || plan->shape_.engine.backend->memory().traits.overcommits
          ? plan->sizes_with(rank, plan->loads(rank, worst_load))
          : plan->largest_within(rank, memory_limit);
  auto engine = std::make_unique<Engine>(plan->spec_, plan->shape_.engine, comm, reserved,
                                         plan->live_passes(plan->layout().stage_of(rank)));
  if (always_fits) return engine;
  engine->set_guard({plan->balanced_loads(rank), memory_limit,
                     [plan, rank, reserved, memory_limit](const std::vector<TokenLoad>& loads) {
                       const ArenaSizes sizes = plan->sizes_with(rank, loads);
                       const Index bytes = plan->total_bytes(sizes, rank);
                       return sizes.is_within(reserved) && sizes.host.is_within(reserved.host)
                                  ? bytes
                                  : std::max(bytes, memory_limit + 1);
                     }});
  return engine;
}

}  // namespace turnout
