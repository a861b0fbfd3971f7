#pragma once

#include "core/integers.h"

// The largest model that a config may describe. Together these keep its bytes, with its gradients
// and optimiser state, below 2^63.

namespace turnout {

constexpr Index kMostLayers = 512;
constexpr Index kMostExperts = Index{1} << 16;
constexpr Index kMostExpertsInAll = Index{1} << 18;
constexpr Index kLargestHidden = Index{1} << 17;
constexpr Index kWidestMlp = Index{1} << 20;
constexpr Index kMostHeads = 4096;
constexpr Index kWidestHead = 4096;
constexpr Index kMostTaps = 64;
constexpr Index kLargestVocabulary = Index{1} << 24;
constexpr Index kMostPositions = Index{1} << 30;

}  // namespace turnout
