#include "comm/host_share.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "core/numa.h"
#include "core/system.h"
#include "support/thread_ranks.h"

namespace turnout::testing {
namespace {

TEST(HostShare, RanksDivideAQuotaHoweverManyCoresEachMayRunOn) {
  unsetenv("OMP_NUM_THREADS");
  setenv("SLURM_CPUS_ON_NODE", "2", 1);
  on_thread_ranks(2, [](Communicator& comm) { EXPECT_EQ(share_of_host(comm, 64).threads, 1); });
  unsetenv("SLURM_CPUS_ON_NODE");
}

TEST(HostShare, RanksWithTheSameCpusDivideThemAndTheirThreads) {
  unsetenv("OMP_NUM_THREADS");
  const CpuSet all = usable_cpus();
  const int threads = std::max(within_core_quota(all.core_count()) / 2, 1);
  on_thread_ranks(2, [&](Communicator& comm) {
    const CpuBinding binding(cpus_of_rank(comm));
    EXPECT_EQ(usable_cpus().ids(), all.for_rank(comm.rank(), 2).ids());
    const int share = share_of_host(comm, 8192).threads;
    EXPECT_TRUE(share == threads || (all.core_count() % 2 == 1 && share == threads + 1)) << share;
  });
  EXPECT_EQ(usable_cpus().ids(), all.ids());
}

TEST(HostShare, RanksThatWereBoundApartKeepTheirCpus) {
  const std::vector<int> ids = usable_cpus().ids();
  on_thread_ranks(2, [&](Communicator& comm) {
    const int own = comm.is_rank0() ? ids.back() : ids.front();
    const CpuBinding launcher(CpuSet({{.node = 0, .core = own, .id = own}}));
    EXPECT_EQ(cpus_of_rank(comm).ids(), std::vector{own});
  });
}

}  // namespace
}  // namespace turnout::testing
