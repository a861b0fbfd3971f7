#include "backend/cuda/export.h"
#include "backend/cuda/moe/routing_balance.h"
#include "backend/cuda/moe/routing_capacity.h"
#include "backend/cuda/moe/routing_rng.h"
#include "backend/cuda/moe/routing_selection.h"
#include "backend/cuda/moe/routing_weights.h"

namespace turnout::cuda {

const Exported<ForEach<MakeGenerator>, ForEach<AddRouterNoise>, SelectRoutes, CountExpertLoads<int>,
               CountExpertLoads<Index>, FillAuxGradient, ForEach<ListClaims>,
               ForEach<ListClaimedExperts>, ForEach<DropPastCapacity>, WeighRoutes,
               FinishRoutingReport, RouteBackward, UpdateRouterBias>
    routing_kernels;

}  // namespace turnout::cuda
