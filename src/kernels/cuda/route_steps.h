#pragma once

#include "kernels/cuda/elements.h"

// The steps that take tokens to their experts' rows and back. RoutePlan describes the arrays.

namespace turnout::cuda {

/// Pairs each route with its expert, for a stable sort. A route to nowhere gets the key `experts`.
struct KeyRoutes {
  const Index* chosen;  // Null sends all to expert 0.
  Index routes, experts;
  std::uint32_t *keys, *numbers;
  FaultFlag fault;

  Index count() const { return routes; }

  TURNOUT_ANYWHERE void operator()(Index route) const {
    const Index expert = chosen != nullptr ? chosen[route] : 0;
    if (expert < -1 || expert > experts) fault.raise(FaultFlag::kExpert, expert);
    keys[route] = static_cast<std::uint32_t>(expert < 0 || expert > experts ? experts : expert);
    numbers[route] = static_cast<std::uint32_t>(route);
  }
};

/// From the sorted pairs. The first indices each place a route, and the rest find an offset.
struct PlaceRoutes {
  const std::uint32_t *keys, *numbers;
  Index routes, experts, top_k;
  Index *offsets, *row_token, *row_route, *route_row;

  Index count() const { return routes + experts + 1; }

  TURNOUT_ANYWHERE void operator()(Index row) const {
    if (row < routes) {
      const Index route = numbers[row];
      row_token[row] = route / top_k;
      row_route[row] = route;
      route_row[route] = keys[row] == experts ? -1 : row;
      return;
    }
    const Index expert = row - routes;
    Index low = 0;
    for (Index high = routes; low < high;) {
      const Index middle = (low + high) / 2;
      keys[middle] < expert ? low = middle + 1 : high = middle;
    }
    offsets[expert] = low;
  }
};

struct GatherRows {
  PackRows input, out;
  const Index* picks;
  Index input_rows, rows, packs;
  FaultFlag fault;

  Index count() const { return rows * packs; }

  TURNOUT_ANYWHERE void operator()(Index i) const {
    const Index pick = picks[i / packs];
    const bool is_valid = pick >= 0 && pick < input_rows;
    if (!is_valid) fault.raise(FaultFlag::kRow, pick);
    out.at(i / packs, i % packs) = is_valid ? input.at(pick, i % packs) : Pack{};
  }
};

/// Each token sums its own rows, in order of choice, so nothing need be atomic.
struct CombineRows {
  PackRows rows, out;
  const Index* route_row;
  Index tokens, top_k, packs;

  Index count() const { return tokens * packs; }

  TURNOUT_ANYWHERE void operator()(Index i) const {
    Widened sum{};
    for (Index choice = 0; choice < top_k; ++choice) {
      const Index row = route_row[i / packs * top_k + choice];
      if (row < 0) continue;
      const Widened term = rows.load(row, i % packs);
      for (int j = 0; j < kPackElements; ++j) sum[j] += term[j];
    }
    out.store(i / packs, i % packs, sum);
  }
};

}  // namespace turnout::cuda
