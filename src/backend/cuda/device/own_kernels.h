#pragma once

#include "backend/cuda/device/failure.h"

// The kernels that the .cu files list with export.h.

namespace turnout::cuda::device {

Failure load_own_kernels();
Failure launch_own_kernel(const KernelLaunch& kernel, cudaStream_t stream);

}  // namespace turnout::cuda::device
