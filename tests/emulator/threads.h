#pragma once

#include <string>
#include <string_view>

#include "backend/cuda/driver.h"
#include "backend/cuda/export.h"

// Runs a kernel's threads. One caller at a time.

namespace turnout::emulator {

/// Null if no .cu file exports it.
const cuda::KernelEntry* find_kernel(std::string_view name);
std::string demangled(const char* name);

/// Each warp runs as far as it can before the next starts, and so does each lane, so a missing
/// barrier gives other bits when `reversed`. Shared memory starts as NaN. Returns what went wrong,
/// or nothing.
std::string run_grid(const cuda::KernelEntry& kernel, const void* arguments, cuda::Grid grid,
                     bool reversed);

}  // namespace turnout::emulator
