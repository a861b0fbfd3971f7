#pragma once

#include <set>
#include <string>

#include "backend/cuda/driver.h"
#include "emulator/queues.h"

// A driver with no GPU behind it. The environment's TURNOUT_EMULATOR holds its options, as in
// "order=shuffled,seed=3,gpus=2"; each different text is a machine of its own.

namespace turnout::emulator {

struct Options {
  Order order = Order::late;
  int seed = 0;
  int reversed = 0;  // 1 runs a kernel's blocks, warps and lanes from the last.
  int protect = 1;   // 0 lets the host touch device memory, for tests of single kernels.
  int gpus = 8;
  int architecture = 90;
  int memory_mib = 16384;
  int busy = 0;  // 1 is as if another process held each GPU in exclusive mode.
  /// Kernels whose names hold this do nothing. The libraries are "cuBLASLt", "CUTLASS" and "CUB".
  /// A semicolon stands for a comma.
  std::string broken;
  int refuses = 0;  // 1 refuses to start the broken kernels.
  int faults = 0;   // 1 has them make an illegal access, after which the GPU runs nothing.
};

/// What the host has asked of a machine.
struct Statistics {
  Index waits = 0, allocations = 0;
  std::set<std::string> kernels;  // Demangled, and for CUTLASS with the number of the instance.
};

/// Returns those of the machine that the environment names, and starts them afresh.
Statistics take_statistics();

}  // namespace turnout::emulator
