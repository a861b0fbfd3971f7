#include <algorithm>
#include <atomic>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "core/error.h"
#include "core/plural.h"

namespace turnout::cpu {

// A stable counting sort. Each part of the tokens counts its routes to each expert, and later
// places them after those of the parts before it.
void plan_routes(Context& context, const Tensor& chosen, const RoutePlan& plan) {
  if (context.is_dry_run()) return;
  const Index experts = plan.offsets.size(0) - 1;
  const Index tokens = plan.route_row.size(0), top_k = plan.route_row.size(1);
  auto* route_row = plan.route_row.data<Index>();
  // A part has many more routes than experts, because the counts are added up on one thread.
  const Index parts =
      std::clamp<Index>(tokens * top_k / std::max<Index>(8 * experts, 512), 1, context.threads());
  const auto first_token = [&](Index part) { return part * tokens / parts; };
  const Index stride = round_up(experts + 1, 8) + 8;  // No two parts share a cache line.
  std::vector<Index> next_rows(parts * stride);

  // `chosen` is read once, so a caller that changes it meanwhile cannot cause a stray write.
  const auto is_known = [&](Index expert) { return expert >= -1 && expert <= experts; };
  std::atomic<bool> are_all_known = true;
  parallel_for(context, parts, [&](Index part, int) {
    for (Index route = first_token(part) * top_k; route < first_token(part + 1) * top_k; ++route) {
      const Index expert = chosen ? chosen.data<Index>()[route] : 0;
      route_row[route] = expert == -1 ? experts : expert;
      is_known(expert) ? void(++next_rows[part * stride + route_row[route]])
                       : are_all_known.store(false);
    }
  });
  if (!are_all_known) {
    const Index* wrong = std::find_if_not(route_row, route_row + tokens * top_k, is_known);
    refuse("chosen sends token {} to expert {}, but the layer has {}; -1 means no route",
           (wrong - route_row) / top_k, *wrong, plural(experts, "expert"));
  }

  for (Index expert = 0, row = 0; expert <= experts; ++expert) {
    plan.offsets.data<Index>()[expert] = row;
    for (Index part = 0; part < parts; ++part)
      row += std::exchange(next_rows[part * stride + expert], row);
  }
  const Index rows = plan.rows();
  expect(plan.offsets.data<Index>()[experts] <= rows);

  auto *row_token = plan.row_token.data<Index>(), *row_route = plan.row_route.data<Index>();
  parallel_for(context, parts, [&](Index part, int) {
    for (Index token = first_token(part), end = first_token(part + 1); token < end; ++token) {
      for (Index route = token * top_k; route < (token + 1) * top_k; ++route) {
        const Index expert = route_row[route];
        const Index row = next_rows[part * stride + expert]++;
        route_row[route] = expert == experts ? -1 : row;
        if (row >= rows) continue;
        row_token[row] = token;
        row_route[row] = route;
      }
    }
  });
}

}  // namespace turnout::cpu
