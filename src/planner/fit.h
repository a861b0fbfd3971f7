#pragma once

#include <limits>

#include "planner/run_plan.h"
#include "settings/given.h"

// Choosing a plan for the machines at hand, and saying what is wrong with one.

namespace turnout {

constexpr Index kNoLimit = std::numeric_limits<Index>::max();

/// What the settings leave to the surroundings.
struct Resources {
  Index ranks = 1;
  int threads = 1;
  Index memory_limit = kNoLimit;  // For each rank.
  Index data_bytes = 0;
  std::shared_ptr<Backend> backend = cpu_backend();
  std::optional<GpuKind> gpu{};  // If so, the limit and the plan are of its memory.
  PeerAccess peer_access = PeerAccess::nccl;

  /// Collective. `threads` and `memory_limit` are the settings', or else this rank's share.
  static Resources of(const Options& options, Communicator& comm);
  /// The same ranks, each on a GPU that has so many bytes for it.
  Resources on_gpu(const Options& options, GpuKind kind, const Context& context, Index free_bytes,
                   PeerAccess access) const;

  /// What a rank takes outside its arenas.
  Index process_bytes() const;
};

/// For example "memory_limit is 8.0 GiB".
std::string limit_of(const Options& options, const Resources& resources);

/// Unless told, it overlaps where tokens travel and the memory allows.
std::shared_ptr<const RunPlan> plan_run(const Options& options, const ModelConfig& config,
                                        Purpose purpose, const Resources& resources);

/// Empty if the plan fits under balanced routing. Else its largest parts, and settings that fit.
std::string explain_out_of_memory(const RunPlan& plan, const Options& options,
                                  const Resources& resources);

/// Each starts with "warning: ".
std::vector<std::string> warnings_about(const RunPlan& plan, const Options& options,
                                        const Resources& resources);

}  // namespace turnout
