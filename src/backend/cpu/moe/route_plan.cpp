#include <algorithm>
#include <numeric>
#include <vector>

#include "backend/cpu/kernels.h"
#include "core/error.h"
#include "core/plural.h"

namespace turnout::cpu {

// A counting sort. It costs a few cycles a route, against thousands for the route's GEMMs.
void plan_routes(Context& context, const Tensor& chosen, const RoutePlan& plan) {
  if (context.is_dry_run()) return;
  const Index experts = plan.offsets.size(0) - 1;
  const Index top_k = plan.route_row.size(1);
  const Index routes = plan.route_row.elements();
  auto* route_row = plan.route_row.data<Index>();

  // `chosen` is read once, so a caller that changes it meanwhile cannot cause a stray write.
  std::vector<Index> next_row(experts + 2);
  for (Index route = 0; route < routes; ++route) {
    const Index expert = chosen ? chosen.data<Index>()[route] : 0;
    if (expert < -1 || expert > experts) {
      refuse("chosen sends token {} to expert {}, but the layer has {}; -1 means no route",
             route / top_k, expert, plural(experts, "expert"));
    }
    route_row[route] = expert < 0 ? experts : expert;
    ++next_row[route_row[route] + 1];
  }
  std::partial_sum(next_row.begin(), next_row.end(), next_row.begin());
  expect(next_row[experts] <= plan.rows());
  std::copy_n(next_row.begin(), experts + 1, plan.offsets.data<Index>());

  for (Index token = 0, route = 0; route < routes; ++token) {
    for (Index choice = 0; choice < top_k; ++choice, ++route) {
      const Index expert = route_row[route];
      const Index row = next_row[expert]++;
      route_row[route] = expert == experts ? -1 : row;
      if (row >= plan.rows()) continue;
      plan.row_token.data<Index>()[row] = token;
      plan.row_route.data<Index>()[row] = route;
    }
  }
}

}  // namespace turnout::cpu
