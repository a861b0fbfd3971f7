#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "backend/cpu/moe/gate.h"
#include "backend/cpu/parallel.h"

namespace turnout::cpu {
namespace {

// A route that asks for a full expert. The smallest survive.
struct Claim {
  std::uint64_t key;
  Index route;

  auto operator<=>(const Claim&) const = default;
};

// Scores are not negative, so their bits are in their order; and unlike floats, NaN's are ordered.
std::uint64_t largest_first(float score) { return ~std::bit_cast<std::uint32_t>(score); }

std::uint64_t key_of(const GateOptions& options, const float* scores, Index rank) {
  using enum GateOptions::DropPolicy;
  const float* const end = scores + options.top_k;
  if (options.drop_policy == probs) {
    const bool is_normalized = options.normalize && !options.normalize_after_drop;
    const float divisor = std::max(std::accumulate(scores, end, 0.0F), options.least_divisor);
    return largest_first(is_normalized ? scores[rank] / divisor : scores[rank]);
  }
  if (options.drop_policy == priority) {
    return static_cast<std::uint64_t>(rank) << 32 | largest_first(*std::max_element(scores, end));
  }
  return options.drop_policy == position ? 0 : rank;
}

}  // namespace

// Where the exact product is a whole number, each system's arithmetic may be one step off it.
Index capacity_of(const GateOptions& options, Index tokens, Index experts) {
  const double factor = options.capacity_factor;
  if (std::isinf(factor) || tokens == 0) return tokens;
  const auto top_k = static_cast<double>(options.top_k);
  const auto count = static_cast<double>(tokens);
  const double even_share = count * top_k / static_cast<double>(experts);
  double slots = 0;
  switch (options.preset) {
    case GateOptions::Preset::none:
      slots = std::ceil(even_share * factor * (1 - 1e-14));
      break;
    case GateOptions::Preset::deepspeed:
      slots = std::ceil(static_cast<float>(count / static_cast<double>(experts)) *
                        static_cast<float>(factor * top_k));
      break;
    case GateOptions::Preset::tutel:
      slots = top_k * std::floor(factor * static_cast<double>(ceil_div(tokens, experts)));
      break;
    case GateOptions::Preset::megatron:
      slots = std::ceil(even_share * factor);
  }
  return std::max(options.min_capacity, static_cast<Index>(std::min(slots, count)));
}

Index drop_routes(Context& context, const GateOptions& options, const GateDraws& draws,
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
  const RandomStream random = draws.stream("drop");
  for (Index route = 0; route < routes; ++route) {
    if (chosen[route] < 0 || loads[chosen[route]] <= capacity) continue;
    const std::uint64_t key =
        options.drop_policy == GateOptions::DropPolicy::random
            ? random.bits(draws.first_token * options.top_k + route)
            : key_of(options, routing.weights.row<float>(route / options.top_k),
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
