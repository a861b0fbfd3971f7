#pragma once

#include <deque>
#include <optional>

#include "backend/factory.h"
#include "comm/device_link.h"
#include "model/model.h"
#include "optim/optimizer.h"
#include "runtime/cache_slots.h"
#include "runtime/context_parallel.h"
#include "runtime/expert_sharing.h"
#include "runtime/fsdp.h"
#include "runtime/memory_guard.h"
#include "runtime/pipeline_p2p.h"
#include "runtime/readback.h"
#include "schedule/schedule.h"

namespace turnout {

struct EngineOptions {
  Purpose purpose = Purpose::train;
  DType precision = DType::bf16;
  int threads = 1;
  Index positions = 0;  // The longest document, with what is cached of it.
  Remat remat{};
  Layout layout{};
  std::shared_ptr<Backend> backend = cpu_backend();
  Index sequence_length = 0;  // For the `sequence` balance loss; by default `positions`.
  MomentType moments = MomentType::f32;
  Index cache_slots = 1;       // The sequences that are generated at once.
  Index prefill_chunk = 1024;  // The most tokens of prompts that one pass reads.
  Index expert_copy_cost = 0;  // As CopyLimits::cost.
};

/// What a training step's passes need beyond their tokens.
struct StepInputs {
  LossWeights weights{};
  std::uint64_t seed = 0;
  Index step = 0;
};

/// The bytes that the arenas of one kind of memory have reached.
struct MemorySizes {
  Index state = 0;                 // Weights, gradients and moments.
  Index saved = 0, transient = 0;  // The largest pass's activations and temporaries.
  Index workspace = 0, pipeline_p2p = 0;
  Fsdp::BufferBytes fsdp{};

  /// The workspace and all the buffers for transfers.
  Index buffers() const;
  /// Whether no arena is larger than the same one in `reserved`.
  bool is_within(const MemorySizes& reserved) const;

  bool operator==(const MemorySizes&) const = default;
};

/// An engine's: those in its back end's memory, and the host's beside a GPU.
struct ArenaSizes : MemorySizes {
  MemorySizes host{};  // For the experts.
  Index pinned = 0;    // For what the host reads during a pass.

  bool operator==(const ArenaSizes&) const = default;
};

/// The model's nodes under the layout that `placed` has.
ModelGraph graph_of(const Model& model, const EngineOptions& options, const Parameters& placed);

/// One rank's part of a model with its memory, and the one executor of schedules.
class Engine {
 public:
  /// `reserved` is taken in advance, with arenas for so many passes. Past it, the arenas grow as
  /// they are used.
  Engine(const ModelSpec& spec, const EngineOptions& options, Communicator& comm,
         const ArenaSizes& reserved = {}, const LivePasses& passes = {});
  /// An engine for a dry run, which can stand in for any rank.
  Engine(const ModelSpec& spec, const EngineOptions& options, Index rank);

  /// Collective, before any other exchange. It does nothing if the host's transport carries them.
  void connect(PeerAccess access);

  /// The schedule of this rank's pipeline stage.
  Schedule schedule(Purpose purpose, Index microbatches) const;
  /// Collective. Runs the actions on this rank's `batches`. `on_done` gets a pass's outputs after
  /// its last action, which may only be queued: it reads results through `readback`.
  void execute(const Schedule& schedule, std::span<const TokenBatch> batches, Purpose purpose,
               const StepInputs& inputs, FunctionRef<void(const PassOutputs&)> on_done);

  /// Collective. After loading, rounds the master weights and all-gathers them to their replicas.
  void sync_weights();
  /// Collective. The optimiser step, and then the start of that all-gather for the trained weights.
  /// The next `execute` finishes it, or else `await_weights` must.
  void update(const AdamWStep& step);
  void await_weights();
  /// What this rank sends in each `update`.
  Index update_bytes() const;

  /// [blocks, experts]: the last step's routes, which the routers balance against.
  const std::vector<Index>& route_counts() const { return host_route_counts_; }
  void set_route_counts(std::vector<Index> counts);
  void update_router_biases(double rate);
  const ExpertSharing& expert_sharing() const { return sharing_; }

  /// All ranks set one, or none. A pass in which it refuses tokens goes on without them, and its
  /// results are void.
  void set_guard(MemoryGuard guard);
  /// Collective. The most bytes that any rank's guard has refused, or 0 if none has.
  Index oom_bytes();
  /// Whether this rank's has.
  bool has_refused_tokens() const { return guard_ && guard_->needed() > 0; }

  const ModelSpec& spec() const { return spec_; }
  const Layout& layout() const { return options_.layout; }
  Communicator& comm() const { return comm_; }
  Context& context() { return context_; }
  Context& host_context() { return host_context_; }
  Readback& readback() { return readback_; }
  Parameters& parameters() { return parameters_; }
  const Optimizer& optimizer() const { return optimizer_; }
  const EngineOptions& options() const { return options_; }

  /// A dry run has no token counts, so it takes these loads, by layer.
  void assume_loads(std::vector<TokenLoad> loads) { group_.assumed_loads = std::move(loads); }
  ArenaSizes arena_sizes();
  /// For tests: all later scratch, activations and messages start and end as NaN.
  void poison();

 private:
  // Arenas of one purpose. The second is pinned, and is used only by experts on the host.
  struct PassArenas {
    Arena device, host;

    void clear() {
      device.clear();
      host.clear();
    }
  };

  // One pass in flight. What is pending is last, so that it is dropped before its memory.
  struct Slot {
    PassArenas saved;
    Arena pinned;
    PassArenas transient;  // Borrowed from `idle_transients_` while the pass is working.
    bool is_working = false;
    MicroBatch batch{};
    std::optional<SequenceSplit> split{};
    PassOutputs outputs{};
    std::optional<PassState> state{};
    std::vector<Pending> tokens{};
  };

  Engine(const ModelSpec& spec, const EngineOptions& options, Communicator* comm, Index rank,
         const ArenaSizes& reserved);

  Schedule schedule_of(Index stage, Purpose purpose, Index microbatches) const;
  TransferSteps transfers_of(const Schedule& schedule, Purpose purpose, Index microbatches);
  Timeline::Mark mark_time();
  Slot& add_slot();
  Slot& begin_pass(const TokenBatch& batch, Index microbatch, Purpose purpose,
                   const StepInputs& inputs);
  void upload(const TokenBatch& batch, Slot& slot);
  void set_working(Slot& slot, bool is_working);
  PassArenas new_arenas(Index MemorySizes::* size = nullptr);
  Context& context_of(const Parameter& parameter) {
    return parameter.is_on_host ? host_context_ : context_;
  }
  void run(const Action& action, Slot& slot);
  bool admits_tokens(Index layer, const TokenLoad& load);

  ModelSpec spec_;
  EngineOptions options_;
  ArenaSizes reserved_;
  Communicator alone_;
  Communicator& comm_;
  Context context_, host_context_;
  Arena state_, host_state_;
  Parameters parameters_;
  Model model_;
  Optimizer optimizer_;
  ModelGraph graph_;
  ExpertGroup group_;
  ContextGroup context_group_;
  ExpertSharing sharing_;
  std::vector<Tensor> rotary_tables_;
  Tensor route_counts_;
  std::vector<Index> host_route_counts_;
  std::optional<CacheSlots> cache_;
  Readback readback_;
  std::optional<MemoryGuard> guard_;
  Exchange outgoing_;
  std::vector<PassArenas> idle_transients_;
  bool poisoned_ = false;
  // By purpose and number of micro-batches.
  std::map<std::pair<Purpose, Index>, TransferSteps> paired_transfers_;
  std::deque<Fsdp> fsdp_;  // For the back end's memory, and then for any experts on the host.
  std::deque<Slot> slots_;
  // These two are last, so that they are destroyed before the memory that their transfers use.
  PipelineP2p pipeline_p2p_;
  std::optional<DeviceLink> device_link_;
};

}  // namespace turnout
