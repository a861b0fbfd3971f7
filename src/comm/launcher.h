#pragma once

#include <optional>
#include <string_view>

#include "core/integers.h"

namespace turnout {

constexpr std::string_view kTorchCount = "WORLD_SIZE";

/// What the launcher (mpirun, srun or torchrun) says of this process in the environment.
struct Launch {
  std::string_view variable;  // The environment variable that gave `tasks`.
  Index tasks, rank;
  bool is_batch_script = false;  // SLURM has allotted tasks, but not started them.
};

/// Returns nothing if the process was started alone.
std::optional<Launch> find_launch();
/// Refuses a launcher that gives this process a rank, but does not say of how many. Each process
/// would take itself for the only one.
void refuse_unknown_launcher();

}  // namespace turnout
