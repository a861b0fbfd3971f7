#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <string_view>

#include "backend/cuda/driver.h"

namespace turnout::cuda::device {

/// Keeps the text until this thread's next failure.
Failure fail(std::string message);
/// Returns "subject: cause", or null if `cause` is null.
Failure within(std::string_view subject, Failure cause);
/// Null for success. Clears the runtime's last error, which CUTLASS and CUB would take for theirs.
Failure failure_of(cudaError_t error);
/// The failure for a GPU that this build has no code for.
Failure missing_code();
/// Fails if the scratch is smaller than a library asks for.
Failure check_scratch(Scratch scratch, std::size_t needed_bytes);

/// Formats 13000 as "13.0".
std::string cuda_version_text(int version);

}  // namespace turnout::cuda::device
