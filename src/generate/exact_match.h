#pragma once

#include <optional>

#include "core/integers.h"
#include "core/log.h"
#include "turnout/turnout.h"

namespace turnout {

struct ExactMatch {
  Index matches = 0, replies = 0;
};

/// Generates, greedily, the last reply of each chat that `evaluate` would score, and counts those
/// whose answer equals the data's. `tokens` limits a reply. By default that follows from the
/// data's.
ExactMatch score_exact_match(const Settings& settings, std::optional<Index> tokens, const Log& log);

}  // namespace turnout
