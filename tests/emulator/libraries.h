#pragma once

#include "backend/cuda/driver.h"

// Emulates cuBLASLt, CUTLASS and CUB, by their documented rules.

namespace turnout::emulator {

// These return what the library would refuse on the host.
cuda::Failure refusal_of(const cuda::DenseGemm& call);
cuda::Failure refusal_of(const cuda::GroupedGemm& call);
cuda::Failure refusal_of(const cuda::RadixSort& sort);

// These compute what the library would on the GPU.
cuda::Failure execute(const cuda::DenseGemm& call);
cuda::Failure execute(const cuda::GroupedGemm& call);
cuda::Failure execute(const cuda::RadixSort& sort);

}  // namespace turnout::emulator
