// tests/slow/test_numa.py also runs these on an emulated host with two nodes, as TwoNodes needs.

#include "core/numa.h"

#include <gtest/gtest.h>
#include <numaif.h>
#include <sched.h>
#include <unistd.h>

#include <barrier>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <thread>

#include "backend/cpu/parallel.h"
#include "backend/factory.h"
#include "core/memory.h"
#include "core/system.h"

namespace turnout::testing {
namespace {

using Masks = std::multiset<std::vector<int>>;

std::vector<int> cpus_of_thread() {
  cpu_set_t mask;
  sched_getaffinity(0, sizeof mask, &mask);
  std::vector<int> ids;
  for (int id = 0; id < CPU_SETSIZE; ++id) {
    if (CPU_ISSET(id, &mask)) ids.push_back(id);
  }
  return ids;
}

// The barrier holds each worker to one task.
Masks masks_of_team(int workers) {
  std::vector<std::vector<int>> masks(workers);
  std::barrier all_started(workers);
  cpu::parallel_for(cpu_context(workers), workers, [&](Index task, int /*worker*/) {
    masks[task] = cpus_of_thread();
    all_started.arrive_and_wait();
  });
  return {masks.begin(), masks.end()};
}

CpuSet only(int id) { return CpuSet({{.node = 0, .core = id, .id = id}}); }

TEST(Numa, WorkersFollowTheirCallerIntoABindingAndOutOfIt) {
  const CpuSet all = usable_cpus();
  const Masks spread{all.ids(), all.for_worker(1, 4).ids(), all.for_worker(2, 4).ids(),
                     all.for_worker(3, 4).ids()};
  EXPECT_EQ(masks_of_team(4), spread);
  {
    const int last = all.ids().back();
    const CpuBinding binding(only(last));
    EXPECT_EQ(masks_of_team(4).count({last}), 4);
    EXPECT_EQ(sched_getcpu(), last);
  }
  EXPECT_EQ(masks_of_team(4), spread);
  EXPECT_EQ(cpus_of_thread(), all.ids());
}

TEST(Numa, ThreadsThatAreNewToOpenMpKeepTheirBindings) {
  const std::vector<int> all = cpus_of_thread();
  for (const int id : {all.front(), all.back()}) {
    std::thread([&] {
      const CpuBinding binding(only(id));
      EXPECT_EQ(masks_of_team(2), (Masks{{id}, {id}}));
    }).join();
  }
}

TEST(Numa, ABindingCanBeLiftedForAWhile) {
  const std::vector<int> all = cpus_of_thread();
  const CpuBinding binding(only(all.back()));
  {
    const CpuBinding lifted = CpuBinding::lifted();
    EXPECT_EQ(cpus_of_thread(), all);
  }
  EXPECT_EQ(cpus_of_thread(), std::vector{all.back()});
}

TEST(Numa, NothingIsBoundOnceTheUserHasToldOpenMp) {
  const std::vector<int> all = cpus_of_thread();
  setenv("OMP_PROC_BIND", "false", 1);
  {
    const CpuBinding binding(only(all.back()));
    EXPECT_EQ(cpus_of_thread(), all);
  }
  unsetenv("OMP_PROC_BIND");
}

using Mebibytes = std::map<int, Index>;  // By node.

// Counts small pages, since with two nodes every 256th of them would be on the same one.
Mebibytes where_is(const std::byte* data, Index mebibytes) {
  constexpr Index kPage = 4096;
  Mebibytes bytes;
  for (Index offset = 0; offset < mebibytes << 20; offset += kPage) {
    int node = -1;
    get_mempolicy(&node, nullptr, 0, const_cast<std::byte*>(data + offset),
                  MPOL_F_NODE | MPOL_F_ADDR);
    bytes[node] += kPage;
  }
  for (auto& [node, count] : bytes) count = (count + (1 << 19)) >> 20;
  return bytes;
}

Mebibytes where_one_thread_writes(Index mebibytes) {
  const auto block = host_memory().allocate("test", mebibytes << 20);
  std::memset(block.get(), 1, mebibytes << 20);
  return where_is(block.get(), mebibytes);
}

TEST(DISABLED_TwoNodes, ABlockIsDealtToBothWhoeverWritesIt) {
  Mebibytes found = where_one_thread_writes(64);
  EXPECT_NEAR(found[0], 32, 2);  // The block need not start on a huge page.
  EXPECT_NEAR(found[1], 32, 2);
}

TEST(DISABLED_TwoNodes, SoIsAMappedFile) {
  std::FILE* file = std::tmpfile();
  ASSERT_EQ(ftruncate(fileno(file), 16 << 20), 0);
  const FileMapping mapping(fileno(file), 16 << 20);
  EXPECT_EQ(where_is(mapping.populate(0, 16 << 20), 16), (Mebibytes{{0, 8}, {1, 8}}));
  EXPECT_EQ(describe_placement(4),
            "each thread keeps to one node; memory is interleaved over nodes 0, 1");
  std::fclose(file);
}

TEST(DISABLED_TwoNodes, ARankOnOneNodeFillsThatAndThenOverflows) {
  const CpuBinding binding(usable_cpus().for_rank(1, 2));
  EXPECT_EQ(where_one_thread_writes(64), (Mebibytes{{1, 64}}));
  Mebibytes found = where_one_thread_writes(800);  // A node has 768.
  EXPECT_GT(found[0], 0);
  EXPECT_GT(found[1], found[0]);
}

TEST(DISABLED_TwoNodes, TheUsersPolicyWins) {
  const unsigned long node_1 = 0b10;
  ASSERT_EQ(set_mempolicy(MPOL_BIND, &node_1, 64), 0);
  EXPECT_EQ(where_one_thread_writes(64), (Mebibytes{{1, 64}}));
  set_mempolicy(MPOL_DEFAULT, nullptr, 0);
}

}  // namespace
}  // namespace turnout::testing
