#pragma once

#include "runtime/engine.h"
#include "schedule/simulator.h"

namespace turnout {

struct RunShape {
  EngineOptions engine{};
  Index microbatch = 1;          // In sequences.
  Index microbatches = 1;        // Each rank's gradient accumulation steps.
  Index process_bytes = 0;       // What each rank takes outside its arenas.
  Index host_process_bytes = 0;  // The same on the host, beside a GPU.
};

/// A rank's memory in bytes, under balanced routing.
struct RankMemory {
  Index parameters = 0;  // Elements, not bytes.
  Index weights = 0, gradients = 0, optimizer = 0, activations = 0;
  Index buffers = 0;  // For transfers, and kernels' scratch.
  Index process = 0;  // Code, MPI or NCCL, data, and partly used pages.
  /// What the worst routing adds.
  Index worst_activations = 0, worst_buffers = 0;

  Index peak() const { return weights + gradients + optimizer + activations + buffers + process; }
  Index worst_case() const { return peak() + worst_activations + worst_buffers; }
};

/// What a run will store and do on every rank. It needs no other rank and none of that memory:
/// sizes come from a dry run of the model on its back end, so they cannot drift from a real run's.
class RunPlan {
 public:
  RunPlan(ModelSpec spec, RunShape shape);

  const ModelSpec& spec() const { return spec_; }
  const RunShape& shape() const { return shape_; }
  const Layout& layout() const { return shape_.engine.layout; }
  const Parameters& parameters() const { return parameters_; }
  const Model& model() const { return model_; }
  const ModelGraph& graph() const { return graph_; }
  /// One for each pipeline stage.
  const std::vector<Schedule>& schedules() const { return schedules_; }
  const LivePasses& live_passes(Index stage) const { return live_[stage]; }
  const std::vector<RankMemory>& ranks() const { return ranks_; }

  /// What each rank takes on the host, if the experts are there beside a GPU. Otherwise empty.
  const std::vector<RankMemory>& host_ranks() const { return host_ranks_; }
  /// The most that any rank takes there. It counts the worst routing, because the buffers are
  /// pinned.
  Index host_bytes() const;

  /// The rank with the highest peak.
  const RankMemory& fullest() const;
  /// The highest peak of any rank under the worst routing.
  Index worst_case_bytes() const;

  /// The first rank's arenas under balanced routing.
  const ArenaSizes& first_arenas() const { return first_arenas_; }
  /// What each layer's dispatch brings a rank under balanced routing.
  std::vector<TokenLoad> balanced_loads(Index rank) const;

  /// An engine with room for the worst routing. If that is above `memory_limit`, it has a guard,
  /// which keeps the plan alive; and a GPU, whose memory cannot be overcommitted, gets room for the
  /// most uneven routing that fits.
  static std::unique_ptr<Engine> make_engine(const std::shared_ptr<const RunPlan>& plan,
                                             Communicator& comm, Index memory_limit);

 private:
  template <class Estimate>
  std::vector<TokenLoad> loads(Index rank, const Estimate& estimate) const;
  ArenaSizes measure(Engine& engine, std::vector<TokenLoad> loads) const;
  Index activation_bytes(const MemorySizes& sizes, Index rank) const;
  ArenaSizes sizes_with(Index rank, std::vector<TokenLoad> loads) const;
  Index total_bytes(const ArenaSizes& sizes, Index rank) const;
  ArenaSizes largest_within(Index rank, Index limit) const;
  void add_state(const Parameter& parameter, Index times);
  void add_states();
  void add_working_memory();
  void set_working_memory(RankMemory& memory, const MemorySizes& balanced, const MemorySizes& worst,
                          Index rank) const;

  ModelSpec spec_;
  RunShape shape_;
  Parameters parameters_;
  Model model_;
  ModelGraph graph_;
  std::vector<Schedule> schedules_;
  std::vector<LivePasses> live_;
  std::vector<RankMemory> ranks_, host_ranks_;
  ArenaSizes first_arenas_;
  TokenBatch batch_;  // A micro-batch of the largest size, for the dry runs.
};

}  // namespace turnout
