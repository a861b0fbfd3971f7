#include "comm/host_share.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "support/thread_ranks.h"

namespace turnout::testing {
namespace {

TEST(HostShare, RanksDivideAQuotaHoweverManyCoresEachMayRunOn) {
  unsetenv("OMP_NUM_THREADS");
  setenv("SLURM_CPUS_ON_NODE", "2", 1);
  on_thread_ranks(2, [](Communicator& comm) { EXPECT_EQ(share_of_host(comm, 64).threads, 1); });
  unsetenv("SLURM_CPUS_ON_NODE");
}

}  // namespace
}  // namespace turnout::testing
