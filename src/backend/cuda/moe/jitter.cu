#include "backend/cuda/export.h"
#include "backend/cuda/moe/jitter.h"

namespace turnout::cuda {

const Exported<JitterRows> jitter_kernels;

}  // namespace turnout::cuda
