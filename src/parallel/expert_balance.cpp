#include "parallel/expert_balance.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <tuple>

#include "parallel/box.h"

namespace turnout {
namespace {

// One step's counts only predict the next's, so evening out less than this would chase noise.
constexpr Index kToleratedPercent = 10;

// The ranks' loads, as copies are added one by one.
class RankLoads {
 public:
  RankLoads(std::span<const Index> counts, const CopyLimits& limits)
      : limits_(limits),
        kept_(counts.begin(), counts.end()),
        loads_(ceil_div(std::ssize(counts), limits.experts_per_rank)),
        lent_(loads_.size()),
        held_(loads_.size()),
        mean_(ceil_div(std::reduce(counts.begin(), counts.end()), std::ssize(loads_))) {
    for (Index expert = 0; expert < std::ssize(counts); ++expert)
      loads_[expert / limits.experts_per_rank] += counts[expert];
  }

  bool is_even() const {
    return std::ranges::max(loads_) - mean_ <= mean_ * kToleratedPercent / 100;
  }

  Index duration() const {
    return std::ranges::max(loads_) +
           limits_.cost * std::max(std::ranges::max(lent_), std::ranges::max(held_));
  }

  // Gives the idlest rank that has a free slot all that it can take of the busiest rank's busiest
  // expert. Neither crosses the mean, so no rank both lends and holds, or holds an expert twice.
  std::optional<ExpertCopy> add_copy() {
    const Index owner = std::ranges::max_element(loads_) - loads_.begin();
    Index holder = owner;
    for (Index rank = 0; rank < std::ssize(loads_); ++rank) {
      if (held_[rank] < limits_.slots && loads_[rank] < loads_[holder]) holder = rank;
    }
    const Range own = tile_of(std::ssize(kept_), limits_.experts_per_rank, owner);
    const Index expert =
        std::max_element(kept_.begin() + own.first, kept_.begin() + own.end()) - kept_.begin();
    const Index routes = std::min({kept_[expert], loads_[owner] - mean_, mean_ - loads_[holder]});
    if (routes <= 0) return std::nullopt;
    kept_[expert] -= routes;
    loads_[owner] -= routes;
    loads_[holder] += routes;
    ++lent_[owner];
    ++held_[holder];
    return ExpertCopy{expert, holder, 0, routes};
  }

 private:
  CopyLimits limits_;
  std::vector<Index> kept_;                 // By expert: the routes that its owner still has.
  std::vector<Index> loads_, lent_, held_;  // By rank.
  Index mean_;
};

}  // namespace

// A copy may gain nothing until an equally busy rank has one too. So it adds all that it can, and
// then goes back to the best point on the way.
std::vector<ExpertCopy> plan_expert_copies(std::span<const Index> counts,
                                           const CopyLimits& limits) {
  RankLoads loads(counts, limits);
  if (loads.is_even()) return {};
  std::vector<ExpertCopy> copies;
  Index shortest = loads.duration(), worthwhile = 0;
  while (const auto copy = loads.add_copy()) {
    copies.push_back(*copy);
    if (loads.duration() >= shortest) continue;
    shortest = loads.duration();
    worthwhile = std::ssize(copies);
  }
  copies.resize(worthwhile);
  std::ranges::sort(copies, {},
                    [](const ExpertCopy& copy) { return std::tuple(copy.holder, copy.expert); });
  for (std::size_t i = 1; i < copies.size(); ++i) {
    if (copies[i].holder == copies[i - 1].holder) copies[i].slot = copies[i - 1].slot + 1;
  }
  return copies;
}

}  // namespace turnout
