#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/cpu/moe/routing.h"
#include "backend/cpu/parallel.h"
#include "ops/routing_capacity.h"

namespace turnout::cpu {
namespace {

// A route to an expert that is over capacity. The smallest claims survive.
struct Claim {
  std::uint64_t key;
  Index route;

  auto operator<=>(const Claim&) const = default;
};

}  // namespace

Index drop_routes(Context& context, const RoutingOptions& options, const RoutingRng& rng,
                  Index capacity, const Tensor& counts, const Routing& routing) {
  if (std::isinf(options.capacity_factor)) return 0;
  const Arena::Scope scope(context.workspace());
  const Index routes = routing.chosen.elements();
  auto* claims =
      context.workspace().allocate("router.claims", DType::i64, {routes, 2}).data<Claim>();
  if (context.is_dry_run()) return 0;

  const auto* loads = counts.data<Index>();
  std::vector<Index> ends(counts.size(0));
  Index dropped = 0;
  for (Index expert = 0, used = 0; expert < counts.size(0); ++expert) {
    ends[expert] = used;
    if (loads[expert] <= capacity) continue;
    used += loads[expert];
    dropped += loads[expert] - capacity;
  }
  auto* chosen = routing.chosen.data<Index>();
  const CounterRng random = rng.generator("drop");
  for (Index route = 0; route < routes; ++route) {
    if (chosen[route] < 0 || loads[chosen[route]] <= capacity) continue;
    const std::uint64_t key =
        options.drop_policy == RoutingOptions::DropPolicy::random
            ? random.bits(rng.first_token * options.top_k + route)
            : claim_key(options, routing.weights.row<float>(route / options.top_k),
                        route % options.top_k);
    claims[ends[chosen[route]]++] = {key, route};
  }
  parallel_for(context, counts.size(0), [&](Index expert, int /*worker*/) {
    if (loads[expert] <= capacity) return;
    Claim* const end = claims + ends[expert];
    Claim* const first_dropped = end - loads[expert] + capacity;
    std::nth_element(end - loads[expert], first_dropped, end);
    for (const Claim* claim = first_dropped; claim != end; ++claim) chosen[claim->route] = -1;
  });
  return dropped;
}

}  // namespace turnout::cpu
