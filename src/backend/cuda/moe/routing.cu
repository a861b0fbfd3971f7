#include "backend/cuda/export.h"
#include "backend/cuda/moe/routing_balance.h"
#include "backend/cuda/moe/routing_capacity.h"
#include "backend/cuda/moe/routing_rng.h"
#include "backend/cuda/moe/routing_selection.h"
#include "backend/cuda/moe/routing_weights.h"

namespace turnout::cuda {

const Exported<ForEach<MakeRandomStream>, ForEach<AddGateNoise>, SelectRoutes, CountGateLoads<int>,
               CountGateLoads<Index>, FillPressure, ForEach<ListClaims>,
               ForEach<ListClaimedExperts>, ForEach<DropPastCapacity>, WeighRoutes,
               FinishGateReport, GateBackward, UpdateRouterBias>
    gate_kernels;

}  // namespace turnout::cuda
