#pragma once

#include "backend/cuda/device/failure.h"

namespace turnout::cuda::device {

Failure run_sort(const RadixSort& sort, Scratch scratch, cudaStream_t stream);
/// CUB does not name its kernels, so this runs sorts that use them all, and waits for them.
Failure load_sort_kernels(Driver& driver);

}  // namespace turnout::cuda::device
