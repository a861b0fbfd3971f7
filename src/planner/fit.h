#pragma once

#include <limits>

#include "core/log.h"
#include "planner/hardware.h"
#include "planner/run_plan.h"

// Planning one layout for the machines at hand, and saying what is wrong with a plan.

namespace turnout {

constexpr Index kNoLimit = std::numeric_limits<Index>::max();

/// What the machines offer a run.
struct Resources {
  Index ranks = 1;
  int threads = 1;
  Index memory_limit = kNoLimit;  // For each rank.
  Index data_bytes = 0;
  std::shared_ptr<Backend> backend = cpu_backend();
  std::optional<GpuKind> gpu{};  // If set, the limit and the plan are of the GPU's memory.
  PeerAccess peer_access = PeerAccess::nccl;
  bool experts_on_host = false;  // Only with a GPU.
  Index host_limit = kNoLimit;   // A rank's share of its machine's memory.
  const GpuModel* gpu_model = nullptr;
  Index ranks_per_node = 0;  // 0 if the ranks have not been started.

  /// Collective. `threads` and `memory_limit` are the settings', or else this rank's share.
  static Resources of(const HardwareConfig& hardware, Communicator& comm);
  /// The same ranks, each on a GPU that has so many bytes for it.
  Resources on_gpu(const HardwareConfig& hardware, GpuKind kind, const GpuModel& model,
                   const Context& context, Index free_bytes, PeerAccess access) const;

  Speeds speeds(const PlannerConfig& config) const;
  /// What a rank takes outside its arenas.
  Index process_bytes() const;
  /// Whether the plan fits under balanced routing.
  bool holds(const RunPlan& plan) const {
    return plan.fullest().peak() <= memory_limit && plan.host_bytes() <= host_limit;
  }
};

/// For example "memory_limit is 8.0 GiB".
std::string limit_of(const HardwareConfig& hardware, const Resources& resources);

/// The pipeline of a choice. Unless the settings cut the model, its parts are balanced by FLOPs.
Pipeline pipeline_of(const LayoutChoice& choice, const PlannerConfig& config, const ModelSpec& spec,
                     const Model& model);
std::shared_ptr<const RunPlan> plan_choice(const LayoutChoice& choice, const PlannerConfig& config,
                                           const ModelSpec& spec, const Resources& resources);
LayoutChoice choice_of(const RunPlan& plan);

/// Returns nothing if the plan fits under balanced routing. Otherwise it names what takes the most
/// memory, and settings that would fit.
std::string explain_out_of_memory(const RunPlan& plan, const PlannerConfig& config,
                                  const Resources& resources);

/// Warns of a layout that works, but wastes memory or ranks, or may run out of memory.
void log_layout_warnings(const RunPlan& plan, const HardwareConfig& hardware,
                         const Resources& resources, const Log& log);

}  // namespace turnout
