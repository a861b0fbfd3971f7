#include "schedule/pipeline.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

namespace turnout {

Index Pipeline::part_of(NodeId node) const {
  if (node.type->position == NodeType::Position::first_stage) return 0;
  if (node.type->position == NodeType::Position::last_stage) return parts() - 1;
  return part_of_layer(node.layer);
}

Index Pipeline::part_of_layer(Index layer) const {
  return std::ranges::upper_bound(cuts, layer) - cuts.begin();
}

namespace {

// Dynamic programming over (parts, layers): best[end] is the least `fold` of the costs of the parts
// so far, if they hold layers [0, end). With max as the fold, that minimises the costliest part.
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

std::vector<Index> with_layer_moved(std::vector<Index> cuts, Index from_part, Index to_part) {
  for (Index cut = std::min(from_part, to_part); cut < std::max(from_part, to_part); ++cut)
    cuts[cut] += to_part < from_part ? 1 : -1;
  return cuts;
}

// Greedily moves one layer at a time out of the busiest stage. `cost(cuts, part)` is a part's cost.
template <class Cost>
void relieve_busiest_stage(std::vector<Index>& cuts, Index layers, Index stages, const Cost& cost) {
  const Index parts = std::ssize(cuts) + 1;
  std::vector<double> totals(stages);
  // The busiest stage's cost, and then how uneven the stages and the parts are.
  const auto badness = [&](const std::vector<Index>& tried) {
    std::ranges::fill(totals, 0);
    double part_squares = 0;
    for (Index part = 0; part < parts; ++part) {
      totals[part % stages] += cost(tried, part);
      part_squares += cost(tried, part) * cost(tried, part);
    }
    return std::tuple(std::ranges::max(totals),
                      std::inner_product(totals.begin(), totals.end(), totals.begin(), 0.0),
                      part_squares);
  };
  for (Index moves = 0; moves < layers; ++moves) {
    auto least = badness(cuts);
    std::vector<Index> best = cuts;
    for (Index from = std::ranges::max_element(totals) - totals.begin(); from < parts;
         from += stages) {
      const Index first = from == 0 ? 0 : cuts[from - 1];
      if (from == parts - 1 ? first == layers : cuts[from] - first == 1) continue;
      for (Index to = 0; to < parts; ++to) {
        const std::vector<Index> tried = with_layer_moved(cuts, from, to);
        if (const auto value = badness(tried); value < least)
          std::tie(least, best) = std::tie(value, tried);
      }
    }
    if (std::exchange(cuts, best) == best) return;
  }
}

}  // namespace

std::vector<Index> balanced_cuts(std::span<const double> layer_costs, double first_part_cost,
                                 double last_part_cost, Index stages, Index chunks) {
  const Index parts = stages * chunks;
  const Index layers = std::ssize(layer_costs);
  std::vector<double> before(layers + 1);
  std::partial_sum(layer_costs.begin(), layer_costs.end(), before.begin() + 1);
  const auto cost = [&](Index part, Index first, Index end) {
    return before[end] - before[first] + (part == 0 ? first_part_cost : 0) +
           (part == parts - 1 ? last_part_cost : 0);
  };
  const std::vector<Index> cheapest =
      best_cuts(layers, parts, cost, [](double rest, double own) { return std::max(rest, own); });
  const auto cost_under = [&](const std::vector<Index>& cuts, Index part) {
    return cost(part, part == 0 ? 0 : cuts[part - 1], part == parts - 1 ? layers : cuts[part]);
  };
  double limit = 0;
  for (Index part = 0; part < parts; ++part) limit = std::max(limit, cost_under(cheapest, part));
  std::vector<Index> cuts = best_cuts(layers, parts, cost, [&](double rest, double own) -> double {
    return own > limit ? INFINITY : rest + own * own;
  });
  if (chunks > 1) relieve_busiest_stage(cuts, layers, stages, cost_under);
  return cuts;
}

}  // namespace turnout
