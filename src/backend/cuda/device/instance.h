#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/backend.h"

namespace turnout::cuda {

/// One row of kInstances. instance.cu defines these for one `kNumber` each time it is compiled.
template <int kNumber>
struct BuiltInstance {
  static const char* run(const ProductLaunch& launch, Scratch& scratch, cudaStream_t stream);
  /// Whether CUTLASS reads GroupProblems as the emulator does. It needs no GPU.
  static bool agrees_on_layouts();
};

/// Null for success.
inline const char* failure_of(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace turnout::cuda
