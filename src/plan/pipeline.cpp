#include "plan/pipeline.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace turnout {

Index Pipeline::part_of(Site site) const {
  if (site.node == Node::embed) return 0;
  if (site.node == Node::head || site.node == Node::merge) return parts() - 1;
  return std::ranges::upper_bound(cuts, site.layer) - cuts.begin();
}

namespace {

// Dynamic programming over (parts, layers), for the least fold of the parts' costs.
template <class Cost, class Fold>
std::vector<Index> best_cuts(Index layers, Index parts, const Cost& cost, const Fold& fold) {
  std::vector<double> best(layers + 1, INFINITY);
  best[0] = 0;
  std::vector<std::vector<Index>> start(parts, std::vector<Index>(layers + 1));
  for (Index part = 0; part < parts; ++part) {
    const bool is_last = part == parts - 1;
    const Index last_end = is_last ? layers : layers - (parts - 2 - part);
    std::vector<double> next(layers + 1, INFINITY);
    for (Index end = is_last ? layers : part + 1; end <= last_end; ++end) {
      for (Index first = is_last ? end : end - 1; first >= part; --first) {
        const double own = cost(part, first, end);
        if (fold(0.0, own) > next[end]) break;
        // On a tie, later parts get more: earlier stages hold more micro-batches.
        if (const double total = fold(best[first], own); total <= next[end]) {
          next[end] = total;
          start[part][end] = first;
        }
      }
    }
    best = std::move(next);
  }
  std::vector<Index> cuts(parts - 1);
  for (Index part = parts - 1, end = layers; part > 0; --part) {
    cuts[part - 1] = end = start[part][end];
  }
  return cuts;
}

}  // namespace

std::vector<Index> balanced_cuts(std::span<const double> layer_costs, double first_part_cost,
                                 double last_part_cost, Index parts) {
  const Index layers = std::ssize(layer_costs);
  std::vector<double> before(layers + 1);
  std::partial_sum(layer_costs.begin(), layer_costs.end(), before.begin() + 1);
  const auto cost = [&](Index part, Index first, Index end) {
    return before[end] - before[first] + (part == 0 ? first_part_cost : 0) +
           (part == parts - 1 ? last_part_cost : 0);
  };
  const std::vector<Index> cheapest =
      best_cuts(layers, parts, cost, [](double rest, double own) { return std::max(rest, own); });
  double limit = 0;
  for (Index part = 0; part < parts; ++part) {
    limit = std::max(limit, cost(part, part == 0 ? 0 : cheapest[part - 1],
                                 part == parts - 1 ? layers : cheapest[part]));
  }
  return best_cuts(layers, parts, cost, [&](double rest, double own) -> double {
    return own > limit ? INFINITY : rest + own * own;
  });
}

}  // namespace turnout
