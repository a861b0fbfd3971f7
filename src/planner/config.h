#pragma once

#include <algorithm>
#include "nn/purpose.h"
#include "optim/optimizer.h"
#include "planner/device_setting.h"
#include "schedule/layout.h"
#include "schedule/model_graph.h"

// What the settings ask of the planner.

namespace turnout {

enum class PipelineSchedule : std::uint8_t { one_f_one_b, zero_bubble };

struct ParallelConfig {
  Mesh mesh{};
  bool data_takes_rest = true;  // The data axis gets the ranks that the others leave.
  Index context = 1;
  std::optional<Index> expert_copies{};  // If it is not set, the planner chooses.
  ShardingRules sharding{};
  Dispatcher dispatcher = Dispatcher::all_to_all;
  PipelineSchedule schedule = PipelineSchedule::one_f_one_b;
  Index chunks = 1;
  std::vector<Index> layers{};  // In each part of the pipeline; if empty, they are balanced.
  std::optional<bool> overlap{}, delay_wgrad{};  // The planner chooses what is not set.

  /// Refuses a mesh with more ranks than the limit.
  Index fewest_ranks() const;
};

constexpr Index kMostThreads = 1024;

enum class ExpertsDevice : std::uint8_t { automatic, cpu, same };

struct HardwareConfig {
  DeviceSetting device{};
  Index threads = 0;  // 0 takes this rank's share of the cores.
  std::optional<Index> memory_limit{};
  ExpertsDevice experts_device = ExpertsDevice::automatic;
};

struct PlannerConfig {
  Purpose purpose = Purpose::train;
  DType precision = DType::bf16;
  Index seq_len = 0, max_len = 0;   // In tokens.
  Index batch = 0, microbatch = 0;  // In sequences.
  Remat remat{};
  ParallelConfig parallel{};
  HardwareConfig hardware{};
  MomentType moments = MomentType::f32;
  bool may_quantize = false;  // Whether a refusal for memory can propose `quantize`.

  bool trains() const { return purpose == Purpose::train; }
  Index longest_sequence() const { return std::max(seq_len, max_len); }
};

}  // namespace turnout
