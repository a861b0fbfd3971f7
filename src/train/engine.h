#pragma once

#include <deque>
#include <optional>
#include <span>

#include "core/function_ref.h"
#include "model/model.h"
#include "train/corpus.h"
#include "train/optimizer.h"

namespace turnout {

struct EngineOptions {
  Purpose purpose = Purpose::train;
  DType precision = DType::bf16;
  int threads = 0;
  Index positions = 0;  // The longest document, with what is cached of it.
  Remat remat{};
};

/// What a training step's passes need beyond their tokens.
struct StepInputs {
  LossWeights weights{};
  std::uint64_t seed = 0;
  Index step = 0;
};

/// The bytes that an engine's arenas have reached.
struct MemoryUse {
  Index state = 0;  // Weights, gradients and moments.
  Index saved = 0, transient = 0, workspace = 0;

  Index activations() const { return saved + transient + workspace; }
  Index total() const { return state + activations(); }
};

/// A model with its memory, and the one executor of schedules.
class Engine {
 public:
  /// `planned` is reserved in advance. Without it, the arenas grow as they are used.
  Engine(const ModelConfig& config, const EngineOptions& options, Device device = Device::cpu,
         const MemoryUse& planned = {});

  /// Runs the actions on `batches`. `on_done` sees each micro-batch after its last action.
  void execute(const Schedule& schedule, std::span<const TokenBatch> batches, Purpose purpose,
               const StepInputs& inputs, FunctionRef<void(const PassState&)> on_done);

  /// i64 [layers, experts]: the last step's routes, which the routers balance against.
  const Tensor& route_counts() const { return route_counts_; }
  void update_router_biases(double rate);

  Index layers() const { return layers_; }
  Context& context() { return context_; }
  Parameters& parameters() { return parameters_; }
  const Optimizer& optimizer() const { return optimizer_; }
  KeyValueCache& cache() { return cache_; }
  MemoryUse memory_use();
  /// For tests: all later scratch and activations start as NaN.
  void poison();

 private:
  // The memory of one micro-batch in flight.
  struct Slot {
    Arena saved, transient;
    std::optional<PassState> state{};
  };

  Slot& begin_pass(const TokenBatch& batch, Purpose purpose, const StepInputs& inputs,
                   Index first_token);

  EngineOptions options_;
  Index layers_;
  MemoryUse planned_;
  Context context_;
  Arena state_;
  Parameters parameters_;
  Model model_;
  Optimizer optimizer_;
  Tensor rotary_table_, route_counts_;
  KeyValueCache cache_;
  std::deque<Slot> slots_;
  bool poisoned_ = false;
};

}  // namespace turnout
