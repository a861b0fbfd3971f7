#include "train/engine.h"

#include <algorithm>

#include "core/error.h"

namespace turnout {
namespace {

const Parameters& allocated(Parameters& parameters, Arena& arena, Index planned_bytes,
                            const EngineOptions& options) {
  arena.reserve(planned_bytes);
  parameters.allocate(arena, options.precision, options.purpose == Purpose::train);
  return parameters;
}

// Kernels only read a micro-batch, so on the CPU it can stay where it is.
Tensor view_of(const std::vector<Index>& values, Device device) {
  return {const_cast<Index*>(values.data()), DType::i64, {std::ssize(values)}, device};
}

}  // namespace

Engine::Engine(const ModelConfig& config, const EngineOptions& options, Device device,
               const MemoryUse& planned)
    : options_(options),
      layers_(config.layers),
      planned_(planned),
      context_(options.threads, device),
      state_(device),
      model_(parameters_, config),
      optimizer_(state_, allocated(parameters_, state_, planned.state, options)),
      rotary_table_(
          state_.allocate("rotary table", DType::f32, {options.positions, config.head_dim})),
      route_counts_(state_.allocate("route counts", DType::i64, {layers_, config.experts})) {
  if (device == Device::cpu) std::fill_n(route_counts_.data<Index>(), route_counts_.elements(), 0);
  context_.workspace().reserve(planned.workspace);
  fill_rotary_table(context_, config.rope_theta, rotary_table_);
  if (options.purpose != Purpose::generate) return;
  const Shape shape{options.positions, config.kv_heads, config.head_dim};
  for (Index layer = 0; layer < layers_; ++layer) {
    cache_.keys.push_back(state_.allocate("cached keys", options.precision, shape));
    cache_.values.push_back(state_.allocate("cached values", options.precision, shape));
  }
}

Engine::Slot& Engine::begin_pass(const TokenBatch& batch, Purpose purpose, const StepInputs& inputs,
                                 Index first_token) {
  const Device device = context_.device();
  const Router::Mode mode = purpose == Purpose::train   ? Router::Mode::train
                            : purpose == Purpose::score ? Router::Mode::evaluate
                                                        : Router::Mode::generate;
  const auto idle = std::ranges::find_if(slots_, [](const Slot& slot) { return !slot.state; });
  const bool is_new = idle == slots_.end();
  Slot& slot = is_new ? slots_.emplace_back(Slot{Arena(device), Arena(device)}) : *idle;
  for (const auto& [arena, bytes] :
       {std::pair(&slot.saved, planned_.saved), std::pair(&slot.transient, planned_.transient)}) {
    arena->clear();
    if (is_new) arena->reserve(bytes);
    if (poisoned_) arena->poison();
  }
  const Pass pass{.context = context_,
                  .parameters = parameters_,
                  .precision = options_.precision,
                  .batch = {view_of(batch.tokens, device),
                            view_of(batch.targets, device),
                            view_of(batch.positions, device),
                            {view_of(batch.document_offsets, device), batch.longest_document}},
                  .loss_weights = inputs.weights,
                  .cache = purpose == Purpose::generate ? &cache_ : nullptr,
                  .rotary_table = rotary_table_,
                  .routing = {mode,
                              {inputs.seed, inputs.step, 0, first_token},
                              options_.positions,
                              route_counts_},
                  .remat = options_.remat,
                  .saved = purpose == Purpose::train ? slot.saved : slot.transient,
                  .transient = slot.transient};
  slot.state.emplace(PassState{pass, purpose, slot.saved});
  return slot;
}

void Engine::execute(const Schedule& schedule, std::span<const TokenBatch> batches, Purpose purpose,
                     const StepInputs& inputs, FunctionRef<void(const PassState&)> on_done) {
  std::vector<Index> actions_left(batches.size());
  for (const Action& action : schedule) ++actions_left.at(action.microbatch);
  std::vector<Index> first_token{cache_.length};
  for (const TokenBatch& batch : batches) {
    first_token.push_back(first_token.back() + std::ssize(batch.tokens));
  }
  std::vector<Slot*> slot_of(batches.size());
  for (const Action& action : schedule) {
    Slot*& slot = slot_of[action.microbatch];
    if (slot == nullptr) {
      slot =
          &begin_pass(batches[action.microbatch], purpose, inputs, first_token[action.microbatch]);
    }
    model_.run(action, slot->state.value());
    if (--actions_left[action.microbatch] > 0) continue;
    on_done(slot->state.value());
    slot->state.reset();
  }
  if (purpose == Purpose::train) parameters_.finish_gradients(context_);
}

void Engine::update_router_biases(double rate) {
  model_.update_router_biases(context_, parameters_, route_counts_, static_cast<float>(rate));
}

MemoryUse Engine::memory_use() {
  MemoryUse use{.state = state_.peak_bytes(), .workspace = context_.workspace().peak_bytes()};
  for (const Slot& slot : slots_) {
    use.saved += slot.saved.peak_bytes();
    use.transient += slot.transient.peak_bytes();
  }
  return use;
}

void Engine::poison() {
  poisoned_ = true;
  context_.workspace().poison();
}

}  // namespace turnout
