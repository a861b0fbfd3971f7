#pragma once

#include "backend/cuda/driver.h"

// cuBLASLt, CUTLASS and CUB, by their documented rules.

namespace turnout::emulator {

// What the library would refuse on the host.
cuda::Failure refusal_of(const cuda::DenseProduct& product);
cuda::Failure refusal_of(const cuda::GroupedProduct& product);
cuda::Failure refusal_of(const cuda::RadixSort& sort);

// What it would do on the GPU.
cuda::Failure execute(const cuda::DenseProduct& product);
cuda::Failure execute(const cuda::GroupedProduct& product);
cuda::Failure execute(const cuda::RadixSort& sort);

}  // namespace turnout::emulator
