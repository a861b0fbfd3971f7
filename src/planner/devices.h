#pragma once

#include "core/log.h"
#include "planner/search.h"

// Choosing where a run computes.

namespace turnout {

/// How many threads one process starts as ranks: one for each rank of the mesh, if each can have a
/// GPU, and else 1. Training refuses a machine that has some, but too few.
Index local_ranks(const ParallelConfig& parallel, const DeviceSetting& device, Purpose purpose);

struct PlacedRun {
  Resources resources;
  LayoutSearch search;
  std::shared_ptr<const RunPlan> plan;  // The search's first choice, which may not fit.
  DeviceSetting device;                 // Never `auto`. It has an index only if the user chose one.

  bool fits() const { return resources.holds(*plan); }
};

/// Collective. Opens each rank's GPU, checks the kernels that the run will use, and plans it there.
/// With `device=auto` it takes the CPU instead if a rank has no GPU or the run does not fit, or if
/// that is where it ran `before`. Before that, `experts_device=auto` tries only the experts
/// on the CPU. `host` is the CPU's resources.
PlacedRun place_run(const PlannerConfig& config, const ModelSpec& spec, const Resources& host,
                    Communicator& comm, const Log& log,
                    const std::optional<DeviceSetting>& before = {});

/// The same choice for `turnout plan`, which opens no GPU and needs none.
PlacedRun place_without_gpu(const PlannerConfig& config, const ModelSpec& spec,
                            const Resources& host, const Log& log);

}  // namespace turnout
