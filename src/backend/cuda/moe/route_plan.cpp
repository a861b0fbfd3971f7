#include "backend/cuda/moe/route_plan.h"

#include <algorithm>
#include <bit>

#include "backend/cuda/kernels.h"

namespace turnout::cuda {

void plan_routes(Context& context, const Tensor& chosen, const RoutePlan& plan) {
  const Index routes = plan.route_row.elements(), experts = plan.offsets.size(0) - 1;
  require(routes < Index{1} << 31 && experts < Index{1} << 31,
          "on a GPU, routes and experts must be below 2^31");
  const Arena::Scope scope(context.workspace());
  const auto list = [&] { return take_workspace<std::uint32_t>(context, "plan.pairs", routes); };
  std::uint32_t *keys = list(), *numbers = list();
  const ErrorFlag error_flag = Gpu::of(context).error_flag();
  launch_each(context, routes,
              KeyRoutesByExpert{pointer<Index>(chosen), experts, keys, numbers, error_flag});
  if (chosen) {
    const auto bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(experts) | 1));
    const RadixSort sort{keys, numbers, list(), list(), static_cast<int>(routes), bits};
    launch(context, sort);
    keys = static_cast<std::uint32_t*>(sort.sorted_keys);
    numbers = sort.sorted_values;
  }
  launch_each(context, std::max({routes, plan.rows(), experts + 1}),
              PlaceSortedRoutes{keys, numbers, routes, plan.rows(), experts,
                                static_cast<std::uint32_t>(plan.route_row.size(1)),
                                pointer<Index>(plan.offsets), pointer<Index>(plan.row_token),
                                pointer<Index>(plan.row_route), pointer<Index>(plan.route_row),
                                error_flag});
}

}  // namespace turnout::cuda
