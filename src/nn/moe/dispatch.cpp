#include "nn/moe/dispatch.h"

#include <algorithm>

namespace turnout {

DispatchedTokens DispatchedTokens::local(const Tensor& input, const Routes& routes,
                                         const Tensor& indices) {
  const Index rows = routes.chosen ? routes.chosen.elements() : input.size(0);
  return {input, routes, rows, rows, indices};
}

ExpertBatch sort_by_expert(Context& context, Arena& saved, const DispatchedTokens& tokens,
                           Index experts, Index width, double save_factor, Activation activation) {
  const auto& [input, routes, rows, balanced_rows, indices] = tokens;
  const Index top_k = routes.chosen ? routes.chosen.size(1) : 1;
  const RoutePlan plan = RoutePlan::allocate(saved, input.size(0), top_k, experts, rows);
  plan_routes(context, routes.chosen, plan);
  const auto kept = static_cast<Index>(
      std::min(save_factor * static_cast<double>(balanced_rows), static_cast<double>(rows)));
  return {.input = input,
          .route_weights = routes.weights,
          .plan = plan,
          .activation = activation,
          .preactivations = saved.allocate("experts.preactivations", input.dtype(),
                                           {kept, activation.sides() * width}),
          .is_dense = !routes.chosen};
}

}  // namespace turnout
