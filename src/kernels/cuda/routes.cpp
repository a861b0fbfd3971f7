#include <bit>

#include "core/error.h"
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/kernels.h"

namespace turnout::cuda {

void plan_routes(Context& context, const Tensor& chosen, const RoutePlan& plan) {
  const Index routes = plan.route_row.elements(), experts = plan.offsets.size(0) - 1;
  require(routes < Index{1} << 31 && experts < Index{1} << 31,
          "on a GPU, routes and experts must be below 2^31");
  expect(plan.rows() == routes);
  const Arena::Scope scope(context.workspace());
  const auto list = [&] {
    return context.workspace().allocate("gpu.routes", DType::f32, {routes}).data<std::uint32_t>();
  };
  std::uint32_t *keys = list(), *numbers = list(), *sorted_keys = list(), *sorted_numbers = list();
  const Gpu& gpu = *context.gpu();
  gpu.launch(context, KeyRoutes{chosen.data<Index>(), routes, experts, keys, numbers, gpu.fault()});
  gpu.launch(context,
             SortLaunch{keys, numbers, sorted_keys, sorted_numbers, static_cast<int>(routes),
                        std::bit_width(static_cast<std::uint64_t>(experts) | 1)});
  gpu.launch(context,
             PlaceRoutes{sorted_keys, sorted_numbers, routes, experts, plan.route_row.size(1),
                         plan.offsets.data<Index>(), plan.row_token.data<Index>(),
                         plan.row_route.data<Index>(), plan.route_row.data<Index>()});
}

Tensor gathered(Context& context, const RowSource& source) {
  const auto& [matrix, picks] = source;
  if (!picks) return matrix;
  const PackRows input = pack_rows("the input", matrix);
  const Tensor out =
      context.workspace().allocate("gpu.gathered", DType::bf16, {picks.size(0), matrix.size(1)});
  context.gpu()->launch(
      context, GatherRows{input, pack_rows("the input", out), picks.data<Index>(), matrix.size(0),
                          out.size(0), out.size(1) / kPackElements, context.gpu()->fault()});
  return out;
}

}  // namespace turnout::cuda
