#pragma once

#include <bit>
#include <numeric>

#include "core/host_device.h"
#include "ops/routing_options.h"

// Which routes a router drops when an expert is over capacity. All back ends share this source.

namespace turnout {

/// An expert's capacity in routes: about capacity_factor · tokens · top_k / experts. Each preset
/// rounds as its system does, which can differ by one step where that is a whole number.
TURNOUT_HOST_DEVICE Index capacity_of(const RoutingOptions& options, Index tokens, Index experts) {
  const double factor = options.capacity_factor;
  if (std::isinf(factor) || tokens == 0) return tokens;
  const auto top_k = static_cast<double>(options.top_k);
  const auto count = static_cast<double>(tokens);
  const double even_share = count * top_k / static_cast<double>(experts);
  double slots = 0;
  switch (options.preset) {
    case RoutingOptions::Preset::none:
      slots = std::ceil(even_share * factor * (1 - 1e-14));
      break;
    case RoutingOptions::Preset::deepspeed:
      slots = std::ceil(static_cast<float>(count / static_cast<double>(experts)) *
                        static_cast<float>(factor * top_k));
      break;
    case RoutingOptions::Preset::tutel:
      slots = top_k * std::floor(factor * static_cast<double>(ceil_div(tokens, experts)));
      break;
    case RoutingOptions::Preset::megatron:
      slots = std::ceil(even_share * factor);
  }
  return std::max(options.min_capacity, static_cast<Index>(std::min(slots, count)));
}

/// A sort key that puts the largest score first. Scores are not negative, so their bits are in the
/// same order as their values, and unlike floats the bits of a NaN are ordered too.
constexpr std::uint64_t largest_first(float score) { return ~std::bit_cast<std::uint32_t>(score); }

/// The priority of a token's choice number `rank`, given its top_k `scores`. At a full expert the
/// smallest keys survive, and among equal keys the earliest routes. The random policy draws its
/// keys instead.
constexpr std::uint64_t claim_key(const RoutingOptions& options, const float* scores, Index rank) {
  using enum RoutingOptions::DropPolicy;
  const float* const end = scores + options.top_k;
  if (options.drop_policy == probs) {
    const bool is_normalized = options.normalize && !options.normalize_after_drop;
    const float divisor = std::max(std::accumulate(scores, end, 0.0F) + options.divisor_epsilon,
                                   options.least_divisor);
    return largest_first(is_normalized ? scores[rank] / divisor : scores[rank]);
  }
  if (options.drop_policy == priority) {
    return static_cast<std::uint64_t>(rank) << 32 | largest_first(*std::max_element(scores, end));
  }
  return options.drop_policy == position ? 0 : rank;
}

}  // namespace turnout
