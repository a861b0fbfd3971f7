#include "core/topology.h"

#include <gtest/gtest.h>

#include <map>

namespace turnout::testing {
namespace {

using Ids = std::vector<int>;

// Numbered as Linux does on x86: every core's first CPU, and then their siblings. Some firmware
// deals the cores to the nodes in turn.
CpuSet host_of(int nodes, int cores_per_node, int siblings, bool alternates = false) {
  const int cores = nodes * cores_per_node;
  std::vector<Cpu> cpus(static_cast<std::size_t>(cores) * siblings);
  for (int id = 0; Cpu& cpu : cpus) {
    const int core = id % cores;
    cpu = {.node = alternates ? core % nodes : core / cores_per_node, .core = core, .id = id++};
  }
  return CpuSet(cpus);
}

// How many of a team's workers get each set of nodes.
std::map<Ids, int> team_on(const CpuSet& cpus, int workers) {
  std::map<Ids, int> counts;
  for (int worker = 0; worker < workers; ++worker)
    ++counts[cpus.for_worker(worker, workers).nodes()];
  return counts;
}

TEST(Topology, RanksGetWholeNodesWhereTheNumbersAllow) {
  EXPECT_EQ(host_of(2, 3, 2).for_rank(1, 2).ids(), (Ids{3, 4, 5, 9, 10, 11}));
  EXPECT_EQ(host_of(2, 3, 2, true).for_rank(1, 2).ids(), (Ids{1, 3, 5, 7, 9, 11}));
  EXPECT_EQ(host_of(8, 16, 2).for_rank(1, 2).nodes(), (Ids{4, 5, 6, 7}));
  for (int rank = 0; rank < 8; ++rank)
    EXPECT_EQ(host_of(2, 15, 2).for_rank(rank, 8).nodes(), Ids{rank / 4});
}

TEST(Topology, RanksDivideAllTheCoresEvenlyAndSplitNone) {
  const CpuSet host = host_of(4, 6, 2, true);
  for (int ranks = 1; ranks <= 12; ++ranks) {
    Ids taken;
    for (int rank = 0; rank < ranks; ++rank) {
      const CpuSet part = host.for_rank(rank, ranks);
      const Ids ids = part.ids();
      EXPECT_EQ(std::ssize(ids), 2 * part.core_count());
      EXPECT_LT(std::abs(part.core_count() * ranks - 24), ranks);
      taken.insert(taken.end(), ids.begin(), ids.end());
    }
    std::ranges::sort(taken);
    EXPECT_EQ(taken, host.ids()) << ranks;
  }
}

TEST(Topology, RanksWithUnderTwoCoresEachShareNodes) {
  const CpuSet host = host_of(2, 4, 1);
  for (const int ranks : {6, 8, 20}) {
    for (int rank = 0; rank < ranks; ++rank)
      EXPECT_EQ(host.for_rank(rank, ranks).ids(),
                (2 * rank < ranks ? Ids{0, 1, 2, 3} : Ids{4, 5, 6, 7}));
  }
}

TEST(Topology, WorkersAreDealtToNodesInProportionToTheirCores) {
  using Counts = std::map<Ids, int>;
  const CpuSet host = host_of(2, 8, 2, true);
  for (const int workers : {2, 8, 16, 32})
    EXPECT_EQ(team_on(host, workers), (Counts{{{0}, workers / 2}, {{1}, workers / 2}}));
  EXPECT_EQ(team_on(host, 15), (Counts{{{0}, 8}, {{1}, 7}}));
  EXPECT_EQ(host.for_worker(15, 16).core_count(), 8);
  // This rank has four cores of node 0, and two of node 1.
  EXPECT_EQ(team_on(host_of(3, 4, 2).for_rank(0, 2), 6), (Counts{{{0}, 4}, {{1}, 2}}));
}

TEST(Topology, ASmallTeamThatNodesDoNotDivideIsLeftFree) {
  const CpuSet host = host_of(8, 4, 2);
  for (const int workers : {1, 2, 3, 12})
    EXPECT_EQ(team_on(host, workers), (std::map<Ids, int>{{host.nodes(), workers}}));
}

}  // namespace
}  // namespace turnout::testing
