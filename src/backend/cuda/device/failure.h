#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <string_view>

#include "backend/cuda/driver.h"

namespace turnout::cuda::device {

/// Keeps the text until this thread's next failure.
Failure fail(std::string message);
/// Says what failed, before the cause. Success stays null.
Failure within(std::string_view subject, Failure cause);
/// Null for success. Clears the runtime's last error, which CUTLASS and CUB would take for theirs.
Failure failure_of(cudaError_t error);
/// For a GPU that this build has no code for.
Failure missing_code();
/// Null if the host gave a library as much as it asks for.
Failure check_scratch(Scratch scratch, std::size_t needed_bytes);

/// As "13.0" for 13000.
std::string cuda_version_text(int version);

}  // namespace turnout::cuda::device
