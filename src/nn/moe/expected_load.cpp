#include "nn/moe/expected_load.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace turnout {
namespace {

// The probability that a token's top-k include one of a rank's `run` experts:
//   1 - C(experts - run, k) / C(experts, k)
double chance_of_visit(Index experts, Index run, const RoutingOptions& routing) {
  const auto ratio = [](Index a, Index b) {
    return static_cast<double>(std::max<Index>(a, 0)) / static_cast<double>(b);
  };
  if (run == 0) return 0;
  if (routing.force == RoutingOptions::Force::balance) {  // It deals out neighbouring experts.
    const Index spacing = std::gcd(routing.top_k, experts);
    return std::min(1.0, ratio(round_up(run, spacing) + routing.top_k - spacing, experts));
  }
  double misses = 1;
  for (Index i = 0; i < routing.top_k; ++i) misses *= ratio(experts - run - i, experts - i);
  return 1 - misses;
}

}  // namespace

TokenLoad balanced_load(const ExpertSplit& split, const RoutingOptions& routing,
                        Dispatcher dispatcher, Index ranks, Index position, Index tokens) {
  TokenLoad load = worst_load(split, routing, dispatcher, ranks, position, tokens);
  const auto visitors = [&](Index at) {
    const Index run = split.experts_at(at);
    return std::llround(static_cast<double>(tokens) * chance_of_visit(split.experts, run, routing));
  };
  const Index own = split.experts_at(position);
  load.routes = ceil_div(ranks * tokens * routing.top_k * own, split.experts);
  if (dispatcher == Dispatcher::all_gather) return load;
  const Index last = split.expert_ranks() - 1;
  load.sent = std::min<Index>(load.sent, last * visitors(0) + visitors(last));
  load.tokens = ranks * visitors(position);
  return load;
}

TokenLoad worst_load(const ExpertSplit& split, const RoutingOptions& routing, Dispatcher dispatcher,
                     Index ranks, Index position, Index tokens) {
  const Index own = split.experts_at(position);
  const Index copies = split.most_destinations(dispatcher, routing.top_k);
  const Index arriving = own > 0 ? ranks * tokens : 0;
  return {tokens * copies, arriving, arriving * std::min(routing.top_k, own + split.copies)};
}

}  // namespace turnout
