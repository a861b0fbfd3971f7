#pragma once

#include <set>
#include <string>

#include "backend/cuda/driver.h"
#include "emulator/queues.h"

// The GPU emulator: a Driver that runs the CUDA back end on the CPU, for `device=emulator` in a
// development build. It compiles the same kernels as nvcc, and gives each thread a fiber. Only
// cuBLASLt, CUTLASS, CUB and NCCL are replaced, by their documented rules. It is thousands of times
// slower than a GPU, and is not in the wheel. It exposes these bugs:
//
//   - A missing barrier. Each warp runs as far as it can before the next, and shared memory
//     starts as NaN.
//   - A divergent barrier or shuffle, or a misaligned access. The error names the kernel.
//   - A missing event wait, or a buffer reused too early. Queued work runs only when the host
//     waits for it, at once, or in a seeded order, and all three must give the same bits.
//   - The host reading device memory, which is a segmentation fault at that line.
//
// TURNOUT_EMULATOR holds its options, as in "order=shuffled,seed=3,gpus=2". Each different text is
// a machine of its own.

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
  /// Kernels whose names contain this text do nothing. The libraries are named "cuBLASLt",
  /// "CUTLASS" and "CUB". A semicolon stands for a comma.
  std::string broken;
  int refuses = 0;  // 1 refuses to start the broken kernels.
  int faults = 0;   // 1 has them make an illegal access, after which the GPU runs nothing.
};

/// What the host has asked of a machine.
struct Statistics {
  Index waits = 0, allocations = 0;
  std::set<std::string> kernels;  // Demangled, and for CUTLASS with the number of the instance.
};

/// Returns and resets the statistics of the machine that TURNOUT_EMULATOR names.
Statistics take_statistics();

}  // namespace turnout::emulator
