#include "core/cgroups.h"

#include "support/scratch.h"

namespace turnout::testing {
namespace {

using Cgroups = ScratchTest;

TEST_F(Cgroups, TheLowestLimitOfEitherVersionIsFound) {
  write("proc/self/cgroup", "7:memory:/slurm/job_1/step_0\n3:cpu,cpuacct:/slurm/job_1\n0::/a/b\n");
  EXPECT_EQ(CgroupLimits::read(folder).cores, CgroupLimits().cores);
  write("sys/fs/cgroup/memory/slurm/job_1/step_0/memory.limit_in_bytes", "9223372036854771712\n");
  write("sys/fs/cgroup/memory/slurm/job_1/memory.limit_in_bytes", "5000\n");
  for (const auto& [place, quota] : {std::pair("slurm", "-1"), {"slurm/job_1", "250000"}}) {
    const std::string group = std::string("sys/fs/cgroup/cpu,cpuacct/") + place;
    write(group + "/cpu.cfs_quota_us", quota);
    write(group + "/cpu.cfs_period_us", "100000");
  }
  write("sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
  EXPECT_EQ(CgroupLimits::read(folder).memory_bytes, 5000);
  EXPECT_EQ(CgroupLimits::read(folder).cores, 3);
  write("sys/fs/cgroup/a/cpu.max", "200000 100000\n");
  write("sys/fs/cgroup/a/b/memory.max", "4000\n");
  EXPECT_EQ(CgroupLimits::read(folder).memory_bytes, 4000);
  EXPECT_EQ(CgroupLimits::read(folder).cores, 2);
}

}  // namespace
}  // namespace turnout::testing
