#include "comm/thread_groups.h"

#include <gtest/gtest.h>

#include <array>
#include <atomic>

#include "support/thread_ranks.h"

namespace turnout::testing {
namespace {

struct IdleStream final : Stream {
  std::shared_ptr<Event> record(Timing) override { return nullptr; }
  void wait(const Event&) override {}
  void copy(const Tensor&, const Tensor&) override {}
};

struct CountingGroup final : PeerGroup {
  explicit CountingGroup(std::atomic<int>& count) : launches(count) {}
  void exchange(std::span<const Message>, std::span<const Message>, Stream&) override {
    ++launches;
  }
  void check() override {}
  void abort() override {}

  std::atomic<int>& launches;
};

TEST(ThreadGroups, NoRankGoesOnBeforeItsPeersHaveLaunched) {
  constexpr int kRanks = 3;
  std::array<std::atomic<int>, kRanks> launches{};
  on_thread_ranks(kRanks, [&](Communicator& comm) {
    const Index rank = comm.rank(), next = (rank + 1) % kRanks, last = (rank + 2) % kRanks;
    const auto group = launching_together(comm, std::make_unique<CountingGroup>(launches[rank]));
    IdleStream stream;
    for (int round = 1; round <= 12; ++round) {
      if (round % kRanks == rank) std::this_thread::sleep_for(std::chrono::milliseconds(3));
      group->exchange(std::array{Message{next, {}}}, std::array{Message{last, {}}}, stream);
      EXPECT_GE(launches[next], round);
      EXPECT_GE(launches[last], round);
    }
  });
}

TEST(ThreadGroups, APeerThatHangsOrFailsEndsTheWait) {
  for (const bool fails : {false, true}) {
    on_thread_ranks(2, [&](Communicator& comm) {
      std::atomic<int> launches = 0;
      const auto group = launching_together(comm, std::make_unique<CountingGroup>(launches));
      if (comm.rank() == 1) {
        if (fails) group->abort();
        return;
      }
      if (!fails) comm.set_timeout(0.01);
      try {
        IdleStream stream;
        group->exchange(std::array{Message{1, {}}}, {}, stream);
        ADD_FAILURE();
      } catch (const std::runtime_error& error) {
        const std::string message = error.what();
        EXPECT_NE(message.find(fails ? "has failed" : "waiting for rank 1"), std::string::npos);
      }
    });
  }
}

}  // namespace
}  // namespace turnout::testing
