#pragma once

#include <deque>
#include <optional>

#include "plan/schedule.h"
#include "train/engine/memory_guard.h"
#include "train/engine/optimizer.h"
#include "train/engine/stage_link.h"
#include "train/engine/weight_traffic.h"

namespace turnout {

struct EngineOptions {
  Purpose purpose = Purpose::train;
  DType precision = DType::bf16;
  int threads = 0;
  Index positions = 0;  // The longest document, with what is cached of it.
  Remat remat{};
  Layout layout{};
};

/// What a training step's passes need beyond their tokens.
struct StepInputs {
  LossWeights weights{};
  std::uint64_t seed = 0;
  Index step = 0;
};

/// The bytes that an engine's arenas have reached.
struct ArenaSizes {
  Index state = 0;                 // Weights, gradients and moments.
  Index saved = 0, transient = 0;  // Of the largest pass.
  Index workspace = 0, weight_traffic = 0, stage_link = 0;

  bool operator==(const ArenaSizes&) const = default;
};

Outline outline_of(const ModelConfig& config, const EngineOptions& options,
                   const Parameters& placed);

/// One rank's part of a model with its memory, and the one executor of schedules.
class Engine {
 public:
  /// `reserved` is taken in advance, as address space. Past it, the arenas grow as they are used.
  Engine(const ModelConfig& config, const EngineOptions& options, Communicator& comm,
         const ArenaSizes& reserved = {});
  /// On Device::none, standing in for any rank.
  Engine(const ModelConfig& config, const EngineOptions& options, Index rank);

  /// This rank's.
  Schedule schedule(Purpose purpose, Index microbatches) const;
  /// Collective. Runs the actions on this rank's `batches`. `on_done` sees each pass after its last
  /// action.
  void execute(const Schedule& schedule, std::span<const TokenBatch> batches, Purpose purpose,
               const StepInputs& inputs, FunctionRef<void(const PassState&)> on_done);

  /// Collective. Each makes every rank's values follow from the owners' masters.
  void adopt_masters();
  void update(const AdamWStep& step);

  /// i64 [blocks, experts]: the last step's routes, which the routers balance against.
  const Tensor& route_counts() const { return route_counts_; }
  void update_router_biases(double rate);

  /// All ranks set one, or none. A pass in which it refuses tokens goes on without them, and its
  /// results are void.
  void set_guard(MemoryGuard guard) { guard_.emplace(std::move(guard)); }
  /// Collective. The most bytes that a guard has refused; else 0.
  Index refused_bytes();

  const ModelConfig& config() const { return config_; }
  const Layout& layout() const { return options_.layout; }
  Communicator& comm() const { return comm_; }
  Context& context() { return context_; }
  Parameters& parameters() { return parameters_; }
  const Optimizer& optimizer() const { return optimizer_; }
  KeyValueCache& cache() { return cache_; }

  /// For Device::none.
  void assume_loads(std::vector<TokenLoad> loads) { group_.assumed_loads = std::move(loads); }
  ArenaSizes arena_sizes();
  /// For tests: all later scratch, activations and messages start and end as NaN.
  void poison();

 private:
  // One pass in flight. What is pending is last, so that it is dropped before its memory.
  struct Slot {
    Arena saved;
    Arena transient;  // From the pool, while the pass is working.
    bool is_working = false;
    MicroBatch batch{};
    std::optional<PassState> state{};
    std::vector<Pending> tokens{};
    StageLink::Crossing crossing{};
  };

  Engine(const ModelConfig& config, const EngineOptions& options, Communicator* comm, Index rank,
         const ArenaSizes& reserved);

  Slot& begin_pass(const TokenBatch& batch, Index microbatch, Purpose purpose,
                   const StepInputs& inputs);
  void set_working(Slot& slot, bool is_working);
  Arena new_arena(Index bytes);
  void run(const Action& action, Slot& slot);
  void admit_tokens(Index layer, TokenExchange& exchange);

  ModelConfig config_;
  EngineOptions options_;
  ArenaSizes reserved_;
  Communicator alone_;
  Communicator& comm_;
  Context context_;
  Arena state_;
  Parameters parameters_;
  Model model_;
  Optimizer optimizer_;
  Outline outline_;
  ExpertGroup group_;
  Tensor rotary_table_, route_counts_;
  KeyValueCache cache_;
  std::optional<MemoryGuard> guard_;
  Exchange outgoing_;
  std::vector<Arena> idle_transients_;
  bool poisoned_ = false;
  WeightTraffic weight_traffic_;
  StageLink stage_link_;
  std::deque<Slot> slots_;
};

}  // namespace turnout
