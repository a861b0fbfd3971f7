#pragma once

#include "backend/cuda/device/failure.h"

// Dense products, by cuBLASLt.

namespace turnout::cuda::device {

/// cuBLASLt's version and path, or why it could not be loaded.
std::string cublas_description();
/// Makes the handle of this thread's device. A missing library is left for a product to report.
Failure load_cublas();
Failure run_dense(const DenseProduct& product, Scratch scratch, cudaStream_t stream);

}  // namespace turnout::cuda::device
