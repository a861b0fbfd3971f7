#pragma once

#include "backend/cuda/views.h"

// What runs before and after the sort of routes by expert. RoutePlan describes the arrays.

namespace turnout::cuda {

/// Pairs each route with its expert, for a stable sort. A route to nowhere gets the key `experts`.
struct KeyRoutesByExpert {
  const Index* chosen;  // Null sends all to expert 0.
  Index experts;
  std::uint32_t *keys, *numbers;
  ErrorFlag error_flag;

  TURNOUT_DEVICE void operator()(Index route) const {
    const Index expert = chosen != nullptr ? chosen[route] : 0;
    if (expert < -1 || expert > experts) error_flag.raise(ErrorFlag::kExpert, expert);
    keys[route] = static_cast<std::uint32_t>(expert < 0 || expert > experts ? experts : expert);
    numbers[route] = static_cast<std::uint32_t>(route);
  }
};

/// Index i places the i-th sorted route, and finds the i-th offset. If more routes go somewhere
/// than there are rows, it drops them all.
struct PlaceSortedRoutes {
  const std::uint32_t *keys, *numbers;
  Index routes, rows, experts;
  std::uint32_t top_k;
  Index *offsets, *row_token, *row_route, *route_row;
  ErrorFlag error_flag;

  TURNOUT_DEVICE void operator()(Index i) const {
    const bool overflows = rows < routes && keys[rows] < experts;
    if (overflows && i == 0) error_flag.raise(ErrorFlag::kOffsets, keys[rows]);
    const std::uint32_t route = i < routes ? numbers[i] : 0;
    if (i < routes) route_row[route] = overflows || keys[i] == experts ? -1 : i;
    if (i < rows) {
      row_token[i] = i < routes ? route / top_k : 0;
      row_route[i] = route;
    }
    if (i > experts) return;
    Index low = 0;
    for (Index high = overflows ? 0 : routes; low < high;) {
      const Index middle = (low + high) / 2;
      keys[middle] < i ? low = middle + 1 : high = middle;
    }
    offsets[i] = low;
  }
};

}  // namespace turnout::cuda
