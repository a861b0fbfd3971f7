#pragma once

#include "backend/cuda/moe/routing_scores.h"
#include "ops/routing_capacity.h"

// Dropping routes past capacity. Routes are sorted by `claim_key` and then by expert. Both sorts
// are stable, so each expert's routes end up together, with the survivors first.

namespace turnout::cuda {

struct ListClaims {
  RoutingCall call;
  const float* scores;       // [tokens, top_k]
  const CounterRng* random;  // Null unless the drop policy is random.
  std::uint64_t* keys;
  std::uint32_t* routes;

  TURNOUT_DEVICE void operator()(Index route) const {
    const int rank = static_cast<int>(route) % call.top_k;
    keys[route] = random != nullptr ? random->bits(call.first_token * call.top_k + route)
                                    : claim_key(call.options, scores + route - rank, rank);
    routes[route] = static_cast<std::uint32_t>(route);
  }
};

/// The key is the expert + 1, so that padding has 0.
struct ListClaimedExperts {
  const Index* selected;
  const std::uint32_t* routes;
  std::uint32_t* keys;

  TURNOUT_DEVICE void operator()(Index i) const {
    keys[i] = static_cast<std::uint32_t>(selected[routes[i]] + 1);
  }
};

struct DropPastCapacity {
  RoutingCall call;
  const int* real_tokens;
  const std::uint32_t *keys, *routes;

  TURNOUT_DEVICE void operator()(Index i) const {
    const Index capacity = capacity_of(call.options, *real_tokens, call.experts);
    if (i >= capacity && keys[i - capacity] == keys[i]) call.chosen[routes[i]] = -1;
  }
};

}  // namespace turnout::cuda
