#pragma once

#include "core/integers.h"

// How much a file may hold or claim. Each is checked before the memory or time that it guards is
// spent. docs/limits.md lists them; those on records are in python/turnout/_helper/limits.py.

namespace turnout {

/// Limits on a JSON text. A parsed value takes up to 100 bytes, however short its text.
struct TextLimits {
  Index bytes, values;
};

constexpr Index kDeepestNesting = 64;
constexpr TextLimits kConfigLimits{Index{16} << 20, 1'000'000};
constexpr TextLimits kListingLimits{Index{256} << 20, 8'000'000};
constexpr TextLimits kHeaderLimits{100'000'000, kListingLimits.values};  // safetensors' own.
constexpr Index kMostSettings = 4096;

constexpr Index kMostTensors = Index{1} << 20;
constexpr Index kMostShards = 10'000;
constexpr Index kMostDimensions = 16;
constexpr Index kLongestName = 1024;

}  // namespace turnout
