#include <algorithm>
#include <numeric>
#include <vector>

#include "core/error.h"
#include "kernels/checks.h"
#include "kernels/experts.h"

namespace turnout {

RoutePlan RoutePlan::allocate(Arena& arena, Index tokens, Index top_k, Index experts) {
  return {.offsets = arena.allocate("plan.offsets", DType::i64, {experts + 1}),
          .row_token = arena.allocate("plan.row_token", DType::i64, {tokens * top_k}),
          .row_route = arena.allocate("plan.row_route", DType::i64, {tokens * top_k}),
          .route_row = arena.allocate("plan.route_row", DType::i64, {tokens, top_k})};
}

// A counting sort. It costs a few cycles a route, against thousands for the route's products.
void plan_routes(Context& context, const Tensor& chosen, const RoutePlan& plan) {
  if (chosen) check_dense("chosen", chosen, DType::i64, plan.route_row.shape());
  if (context.device() == Device::none) return;
  const Index experts = plan.offsets.size(0) - 1;
  const Index top_k = plan.route_row.size(1);
  const Index routes = plan.route_row.elements();
  const auto expert_of = [&](Index route) { return chosen ? chosen.data<Index>()[route] : 0; };

  auto* offsets = plan.offsets.data<Index>();
  std::fill_n(offsets, experts + 1, 0);
  for (Index route = 0; route < routes; ++route) {
    const Index expert = expert_of(route);
    if (expert < -1 || expert >= experts) {
      refuse("chosen sends token {} to expert {}, but there are {} experts; -1 means no route",
             route / top_k, expert, experts);
    }
    if (expert >= 0) ++offsets[expert + 1];
  }
  std::partial_sum(offsets, offsets + experts + 1, offsets);

  std::vector<Index> next_row(offsets, offsets + experts);
  for (Index route = 0; route < routes; ++route) {
    const Index expert = expert_of(route);
    const Index row = expert < 0 ? -1 : next_row[expert]++;
    plan.route_row.data<Index>()[route] = row;
    if (row < 0) continue;
    plan.row_token.data<Index>()[row] = route / top_k;
    plan.row_route.data<Index>()[row] = route;
  }
}

}  // namespace turnout
