#pragma once

#include <span>
#include <vector>

#include "core/integers.h"

// Which busy experts get copies on idle ranks. It takes only counts and integer arithmetic, so all
// ranks, and a resumed run, make the same plan.

namespace turnout {

/// A copy of `expert` on the rank at position `holder` of the expert-parallel group.
struct ExpertCopy {
  Index expert, holder;
  Index slot;    // A holder's copies fill its slots from 0, in the order of their experts.
  Index routes;  // How many of the expert's counted routes it takes over.

  bool operator==(const ExpertCopy&) const = default;
};

struct CopyLimits {
  Index experts_per_rank;  // Ranks own equal runs of experts, but for the last.
  Index slots;             // The copies that a rank has room for.
  Index cost;              // Moving a copy takes both its ranks as long as so many routes.
};

/// `counts` has each expert's routes. The copies shorten
///   (the most routes on one rank) + cost · (the most copies that one rank lends or holds)
/// and are ordered by holder and slot. There are none if no rank is a tenth above the mean.
std::vector<ExpertCopy> plan_expert_copies(std::span<const Index> counts, const CopyLimits& limits);

}  // namespace turnout
