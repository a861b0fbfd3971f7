#include "backend/cuda/export.h"
#include "backend/cuda/moe/shared_expert_gate.h"

namespace turnout::cuda {

const Exported<ForEach<MixResidual>, ForEach<MixResidualBackward>, SumResidualBias,
               ForEach<GateShared>, ForEach<GateSharedBackward>>
    residual_kernels;

}  // namespace turnout::cuda
