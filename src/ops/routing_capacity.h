#pragma once

#include <bit>
#include <numeric>

#include "core/host_device.h"
#include "ops/routing_options.h"

// Which routes a gate drops. Every back end does this arithmetic with the same source.

namespace turnout {

/// The routes that each expert may take from so many tokens. Where the exact product is a whole
/// number, each system's arithmetic may be one step off it.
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

/// Scores are not negative, so their bits are in their order. Unlike floats, NaN's are ordered too.
constexpr std::uint64_t largest_first(float score) { return ~std::bit_cast<std::uint32_t>(score); }

/// Of a token's route at `rank`, from the scores of all its routes. At a full expert the smallest
/// keys survive, and among equal keys the earliest routes. The random policy draws its keys.
constexpr std::uint64_t claim_key(const RoutingOptions& options, const float* scores, Index rank) {
  using enum RoutingOptions::DropPolicy;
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

}  // namespace turnout
