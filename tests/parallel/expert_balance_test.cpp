#include "parallel/expert_balance.h"

#include <gtest/gtest.h>

#include <numeric>

#include "core/random.h"

namespace turnout {
namespace {

struct Outcome {
  std::vector<Index> loads, lent, held;

  Outcome(const std::vector<Index>& counts, Index per_rank, const std::vector<ExpertCopy>& copies)
      : loads(ceil_div(std::ssize(counts), per_rank)), lent(loads.size()), held(loads.size()) {
    for (Index expert = 0; const Index count : counts) loads[expert++ / per_rank] += count;
    for (const auto& [expert, holder, slot, routes] : copies) {
      loads[expert / per_rank] -= routes;
      loads[holder] += routes;
      ++lent[expert / per_rank];
      ++held[holder];
    }
  }

  Index busiest() const { return std::ranges::max(loads); }
  Index transfers() const { return std::max(std::ranges::max(lent), std::ranges::max(held)); }
};

TEST(ExpertBalance, OneBusyExpertIsSplitAmongAllRanks) {
  const std::vector<Index> counts{0, 0, 0, 900, 0, 0};
  EXPECT_EQ(plan_expert_copies(counts, {2, 1, 10}),
            (std::vector<ExpertCopy>{{3, 0, 0, 300}, {3, 2, 0, 300}}));
}

TEST(ExpertBalance, TwoEquallyBusyRanksAreBothRelieved) {
  const std::vector<Index> counts{800, 800, 0, 0};
  EXPECT_EQ(Outcome(counts, 1, plan_expert_copies(counts, {1, 1, 399})).busiest(), 400);
  EXPECT_TRUE(plan_expert_copies(counts, {1, 1, 400}).empty());
}

TEST(ExpertBalance, AnEvenEnoughStepHasNoCopies) {
  EXPECT_TRUE(plan_expert_copies(std::vector<Index>(4), {2, 2, 0}).empty());
  EXPECT_TRUE(plan_expert_copies(std::vector<Index>{1100, 900}, {1, 1, 0}).empty());
  EXPECT_FALSE(plan_expert_copies(std::vector<Index>{1101, 899}, {1, 1, 0}).empty());
}

TEST(ExpertBalance, AnyPlanKeepsItsLimitsAndPays) {
  const CounterRng random(0, 0, "loads");
  Index drawn = 0, with_copies = 0;
  const auto below = [&](Index limit) { return static_cast<Index>(random.bits(drawn++) % limit); };
  for (int trial = 0; trial < 500; ++trial) {
    SCOPED_TRACE(trial);
    std::vector<Index> counts(1 + below(40));
    const Index skew = 1 + below(20);
    for (Index& count : counts) count = below(Index{2} << below(skew));
    const CopyLimits limits{1 + below(8), below(4), below(2) * below(200)};
    const Index per_rank = limits.experts_per_rank;

    const auto copies = plan_expert_copies(counts, limits);
    std::vector<Index> left = counts;
    for (std::size_t i = 0; i < copies.size(); ++i) {
      const auto& [expert, holder, slot, routes] = copies[i];
      const bool follows = i > 0 && copies[i - 1].holder == holder;
      EXPECT_EQ(slot, follows ? copies[i - 1].slot + 1 : 0);
      EXPECT_TRUE(follows ? copies[i - 1].expert < expert
                          : i == 0 || copies[i - 1].holder < holder);
      EXPECT_LT(slot, limits.slots);
      EXPECT_NE(holder, expert / per_rank);
      EXPECT_GT(routes, 0);
      EXPECT_GE(left[expert] -= routes, 0);
    }
    const Outcome before(counts, per_rank, {}), after(counts, per_rank, copies);
    if (!copies.empty()) {
      ++with_copies;
      EXPECT_LT(after.busiest() + limits.cost * after.transfers(), before.busiest());
    }

    // Free and unlimited copies even out any load that has some.
    const auto free = plan_expert_copies(counts, {per_rank, std::ssize(counts), 0});
    const Index mean =
        ceil_div(std::reduce(counts.begin(), counts.end()), std::ssize(before.loads));
    EXPECT_LE(Outcome(counts, per_rank, free).busiest(), free.empty() ? mean * 11 / 10 : mean);
  }
  EXPECT_GT(with_copies, 150);
}

}  // namespace
}  // namespace turnout
