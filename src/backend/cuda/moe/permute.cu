#include "backend/cuda/export.h"
#include "backend/cuda/moe/permute.h"

namespace turnout::cuda {

const Exported<ForEach<PlaceRoutes>, FindDestinations, ForEach<KeepOwnRoutes>,
               ForEach<GatherRows<Words>>, ForEach<GatherRows<std::uint32_t>>,
               ForEach<GatherRows<std::uint16_t>>, ForEach<ScatterRows<Words>>,
               ForEach<ScatterRows<std::uint32_t>>, ForEach<ScatterRows<std::uint16_t>>,
               ForEach<SumPickedRows<Rows>>, ForEach<SumPickedRows<WholePackRows>>>
    permute_kernels;

}  // namespace turnout::cuda
