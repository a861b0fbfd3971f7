#pragma once

#include "backend/cuda/device/failure.h"

// Dense GEMMs, by cuBLASLt.

namespace turnout::cuda::device {

/// cuBLASLt's version and path, or why it could not be loaded.
std::string cublas_description();
/// Makes the handle of this thread's device. A missing library is left for a GEMM to report.
Failure load_cublas();
Failure run_dense(const DenseGemm& gemm, Scratch scratch, cudaStream_t stream);

}  // namespace turnout::cuda::device
