#pragma once

#include "backend/cuda/device/failure.h"

// CUTLASS's grouped GEMMs: those rows of gemm/instances.h that this build has.

namespace turnout::cuda::device {

struct BuiltInstance {
  /// Runs CUTLASS's own checks, and checks that the scratch is large enough. It needs no GPU.
  Failure (*check)(const GroupedGemm& gemm, Scratch scratch);
  Failure (*run)(const GroupedGemm& gemm, Scratch scratch, cudaStream_t stream);
  cudaError_t (*load)();
  /// Whether CUTLASS reads GroupProblems as the emulator does. It needs no GPU.
  bool (*agrees_on_layouts)();
};

/// instance.cu calls this while the library loads.
void register_instance(int number, const BuiltInstance& instance);

bool instances_agree_on_layouts();
/// Loads the kernels that `choose_instance` can return for this architecture.
Failure load_instances(int architecture);
Failure run_grouped(const GroupedGemm& gemm, Scratch scratch, cudaStream_t stream);

}  // namespace turnout::cuda::device
