#include "backend/cuda/export.h"
#include "backend/cuda/moe/route_plan.h"

namespace turnout::cuda {

const Exported<ForEach<KeyRoutesByExpert>, ForEach<PlaceSortedRoutes>> route_plan_kernels;

}  // namespace turnout::cuda
