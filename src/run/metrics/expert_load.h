#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ops/routing_options.h"

// How a step's tokens were spread over the experts.

namespace turnout {

/// One MoE layer's routes in one step.
struct LayerLoad {
  Index layer = 0;
  std::vector<Index> counts;  // For each expert, before any were dropped.
  Index dropped = 0, recomputed_rows = 0;
  /// Under expert parallelism: the routes that each position of the group computed, and the copies
  /// of busy experts that a group used.
  std::vector<Index> rank_routes{};
  Index copies = 0;

  Index routes() const;
  double worst_over_mean() const;
  double worst_rank_over_mean() const;
  Index dead_experts() const;
  /// -Σ p · ln(p) / ln(experts), where p is an expert's share of the routes. It is 1 when balanced.
  double entropy() const;
};

/// Gives each of its warnings once. `warned` names those that were given, and outlives it.
class LoadMonitor {
 public:
  LoadMonitor(const RoutingOptions& routing, std::set<std::string>& warned)
      : top_k_(routing.top_k),
        is_forced_(routing.force != RoutingOptions::Force::none),
        warned_(warned) {}

  std::optional<std::string> warning_after(Index step, const std::vector<LayerLoad>& loads);

 private:
  Index top_k_;
  bool is_forced_;
  std::vector<Index> bad_steps_;  // For each layer, the consecutive steps with a collapsed load.
  std::set<std::string>& warned_;
};

}  // namespace turnout
