#include "moe/dispatch.h"

#include <algorithm>

namespace turnout {

ExpertBatch dispatch(Context& context, Arena& saved, const Tensor& input, const Routes& routes,
                     Index experts, Index width, double save_factor) {
  const Index tokens = input.size(0);
  const Index top_k = routes.chosen ? routes.chosen.size(1) : 1;
  const RoutePlan plan = RoutePlan::allocate(saved, tokens, top_k, experts);
  plan_routes(context, routes.chosen, plan);
  // One rank has all the experts, so its balanced share is every route.
  const auto rows =
      static_cast<Index>(std::min(save_factor, 1.0) * static_cast<double>(tokens * top_k));
  return {input, routes.weights, plan, Activation{},
          saved.allocate("experts.preactivations", input.dtype(), {rows, 2 * width})};
}

}  // namespace turnout
