#include "backend/cuda/export.h"
#include "backend/cuda/moe/gate_balance.h"
#include "backend/cuda/moe/gate_capacity.h"
#include "backend/cuda/moe/gate_draws.h"
#include "backend/cuda/moe/gate_selection.h"
#include "backend/cuda/moe/gate_weights.h"

namespace turnout::cuda {

const Exported<ForEach<MakeRandomStream>, ForEach<AddGateNoise>, SelectRoutes, CountGateLoads<int>,
               CountGateLoads<Index>, FillPressure, ForEach<ListClaims>,
               ForEach<ListClaimedExperts>, ForEach<DropPastCapacity>, WeighRoutes,
               FinishGateReport, GateBackward, UpdateRouterBias>
    gate_kernels;

}  // namespace turnout::cuda
