#pragma once

#include "model/spec.h"
#include "planner/config.h"

// The layouts that the settings allow.

namespace turnout {

/// The most stages that a model can occupy: one for each layer, and one for the LM head.
inline Index most_parts(const ModelSpec& spec, Index chunks) {
  return spec.layer_count() + (chunks == 1 ? 1 : 0);
}

/// Interleaving needs a micro-batch for each stage, and overlap needs a pair.
inline Index fewest_microbatches(Index stages, Index chunks, bool overlap) {
  return chunks > 1 ? stages : overlap ? 2 : 1;
}

/// Whether `pipeline.layers` is open, or else shares the model's layers among so many parts.
bool layers_add_up(const std::vector<Index>& layers, Index parts, const ModelSpec& spec);

struct CandidateLimits {
  Index ranks = 1;
  Index tokens = 0;  // The most in a rank's part of a micro-batch that is larger than the usual.
  bool experts_on_host = false;
};

/// Visits each layout that keeps what the settings give, and gives every rank work. Its `remat` is
/// left for the caller to choose.
void for_each_candidate(const PlannerConfig& config, const ModelSpec& spec,
                        const CandidateLimits& limits,
                        FunctionRef<void(const LayoutChoice&)> visit);

/// The kinds of recomputation that the settings allow, from the least to the most.
std::vector<Remat> remat_choices(const PlannerConfig& config, const ModelSpec& spec);

}  // namespace turnout
