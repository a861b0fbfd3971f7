#pragma once

#include <algorithm>
#include "nn/purpose.h"
#include "optim/optimizer.h"
#include "planner/device_setting.h"
#include "schedule/layout.h"
#include "schedule/model_graph.h"

// What the settings ask of the planner. It chooses whatever they leave open.

namespace turnout {

enum class PipelineSchedule : std::uint8_t { one_f_one_b, zero_bubble };

/// A value for each setting that the planner can choose.
struct LayoutChoice {
  Mesh mesh{};
  Index context = 1, chunks = 1;
  Index microbatch = 1;
  bool zero_bubble = false, overlap = false;
  Remat remat{};
  Index expert_copies = 0;
  std::optional<Index> expert_copy_cost{};  // In routes. By default it follows from the link.

  Index stages() const { return mesh.size(Axis::stage); }
  Index stage_ranks() const { return mesh.ranks() / stages(); }
  Index data_parallel_size() const { return stage_ranks() / context; }
  bool operator==(const LayoutChoice&) const = default;
};

/// For example "mesh.data".
std::string setting_of(Axis axis);

/// The fewest ranks that have this mesh and context-parallel size. Refuses more than the limit.
Index fewest_ranks_for(const Mesh& mesh, Index context);

struct ParallelConfig {
  std::array<std::optional<Index>, kAxisNames.size()> mesh{};
  std::optional<Index> context{};
  std::optional<Index> expert_copies{}, expert_copy_cost{};
  ShardingRules sharding{};
  Dispatcher dispatcher = Dispatcher::all_to_all;
  std::optional<PipelineSchedule> schedule{};
  std::optional<Index> chunks{};
  std::vector<Index> layers{};  // In each part of the pipeline; if empty, they are balanced.
  std::optional<bool> overlap{}, delay_wgrad{};

  const std::optional<Index>& size(Axis axis) const { return mesh[static_cast<int>(axis)]; }
  std::optional<Index>& size(Axis axis) { return mesh[static_cast<int>(axis)]; }
  /// The mesh with one rank on each open axis.
  Mesh least_mesh() const;
  Index fewest_ranks() const { return fewest_ranks_for(least_mesh(), context.value_or(1)); }
  /// Sets the mesh and the pipeline. `overlap` and expert copies can still give way for memory.
  void pin(const LayoutChoice& choice);
};

struct RematConfig {
  std::optional<double> save_factor{};
  std::optional<bool> layers{};
};

constexpr Index kMostThreads = 1024;

enum class ExpertsDevice : std::uint8_t { automatic, cpu, same };

struct HardwareConfig {
  DeviceSetting device{};
  Index threads = 0;  // 0 takes this rank's share of the cores.
  std::optional<Index> memory_limit{};
  ExpertsDevice experts_device = ExpertsDevice::automatic;

  // These say what the planner should assume of the machines. They change no kernel.
  std::string name = "auto";
  std::optional<double> gflops{};
  std::optional<double> link{}, node_link{};  // In bytes a second.
  std::optional<Index> ranks_per_node{};
};

struct PlannerConfig {
  Purpose purpose = Purpose::train;
  DType precision = DType::bf16;
  Index seq_len = 0, max_len = 0;  // In tokens.
  /// In sequences. An open `microbatch` is the one that a single process would take.
  Index batch = 0, microbatch = 0;
  bool is_microbatch_open = false;
  /// Whether another micro-batch size would give other router losses, or drop other routes.
  bool objective_follows_microbatch = false;
  RematConfig remat{};
  ParallelConfig parallel{};
  HardwareConfig hardware{};
  MomentType moments = MomentType::f32;
  bool may_quantize = false;             // Whether a refusal for memory can propose `quantize`.
  std::optional<LayoutChoice> before{};  // What a resumed run last had.

  bool trains() const { return purpose == Purpose::train; }
  Index longest_sequence() const { return std::max(seq_len, max_len); }
  /// This config with nothing but `overlap` left open.
  PlannerConfig pinned(const LayoutChoice& choice) const;
};

}  // namespace turnout
