#include <gtest/gtest.h>

#include <atomic>
#include <numeric>

#include "comm/world.h"
#include "support/thread_ranks.h"
#include "turnout/error.h"

namespace turnout::testing {
namespace {

// Each rank sends each rank an inner part of a block, and gets its own as whole rows.
void exchange_strided_blocks(Communicator& comm) {
  const Shape block{3, 50, 40};
  const auto inner = [](const Tensor& all) { return all.slice(1, 2, 45).slice(2, 1, 37); };
  std::vector<float> mine(block.elements());
  std::iota(mine.begin(), mine.end(), static_cast<float>(10000 * comm.rank()));
  std::vector<std::vector<float>> got(comm.ranks(), std::vector<float>(3 * 45 * 37));
  Exchange exchange{"blocks"};
  for (Index peer = 0; peer < comm.ranks(); ++peer) {
    exchange.sends.push_back({peer, inner({mine.data(), DType::f32, block})});
    exchange.receives.push_back({peer, {got[peer].data(), DType::f32, {3, 45, 37}}});
  }
  const Index before = comm.bytes_sent();
  comm.run(exchange);
  EXPECT_EQ(comm.bytes_sent() - before, (comm.ranks() - 1) * 3 * 45 * 37 * 4);
  for (Index peer = 0; peer < comm.ranks(); ++peer) {
    std::vector<float> want(got[peer].size());
    for (Index i = 0; i < std::ssize(want); ++i) {
      const Index offset = i / (45 * 37) * 2000 + (i / 37 % 45 + 2) * 40 + i % 37 + 1;
      want[i] = static_cast<float>(10000 * peer + offset);
    }
    EXPECT_TRUE(got[peer] == want);
  }
}

TEST(Communicator, MessagesArriveWholeHoweverTheyAreCut) {
  for (const Index largest : {100, 1000, 10000, 1 << 30}) {
    on_thread_ranks(3, exchange_strided_blocks, {1e-4, largest});
  }
}

TEST(Communicator, AnExchangeMovesWhileNobodyWaits) {
  on_thread_ranks(2,
                  [](Communicator& comm) {
                    comm.begin_timeline();
                    Index mine = comm.rank() + 5, theirs = 0;
                    const Index peer = 1 - comm.rank();
                    Pending pending = comm.start({"unattended",
                                                  Channel::tokens,
                                                  0,
                                                  {{peer, {&mine, DType::i64, {1}}}},
                                                  {{peer, {&theirs, DType::i64, {1}}}}});
                    const double start = now();
                    while (comm.timeline()->take().empty()) ASSERT_LT(now() - start, 60);
                    EXPECT_EQ(theirs, peer + 5);
                    pending.wait();
                  },
                  {0.01});
}

TEST(Communicator, AStallNamesTheExchangeAndTheRank) {
  on_thread_ranks(3, [](Communicator& comm) {
    if (comm.rank() != 1) return;
    comm.set_timeout(0.01);
    Index value = 0;
    try {
      comm.run({.name = "dispatch 7", .receives = {{2, {&value, DType::i64, {1}}}}});
      ADD_FAILURE();
    } catch (const std::runtime_error& error) {
      EXPECT_TRUE(std::string(error.what())
                      .starts_with("'dispatch 7' timed out after 0.01 s, waiting for rank 2;"));
    }
  });
}

TEST(Collectives, EveryRankGetsTheSame) {
  for (const Index ranks : {1, 2, 3, 5, 8}) {
    on_thread_ranks(ranks,
                    [&](Communicator& comm) {
                      std::vector<double> values{1, static_cast<double>(comm.rank())};
                      all_reduce_sum(comm, values, "");
                      EXPECT_EQ(values, (std::vector{1.0 * ranks, 0.5 * ranks * (ranks - 1)}));
                      const auto texts =
                          all_gather_values(comm, std::string(3 * comm.rank(), 'x'), "");
                      for (Index rank = 0; rank < ranks; ++rank)
                        EXPECT_EQ(texts.at(rank), std::string(3 * rank, 'x'));
                    },
                    {1e-4});
  }
}

TEST(Collectives, OneRanksErrorBecomesEveryRanksAndTheyStayInStep) {
  std::atomic<int> told = 0;
  on_thread_ranks(4, [&](Communicator& comm) {
    try {
      collectively(comm, "", [&] {
        if (comm.rank() >= 2) throw InputError("from " + std::to_string(comm.rank()));
      });
    } catch (const InputError& error) {
      told += is_shared_failure(comm) && std::string(error.what()) == "rank 2: from 2";
    }
    EXPECT_TRUE(any_over_ranks(comm, comm.rank() == 3, ""));
  });
  EXPECT_EQ(told, 4);
}

// tests/comm/test_ranks.py starts these under mpirun.

TEST(DISABLED_OnMpi, MessagesArriveWholeHoweverTheyAreCut) {
  for (const Index largest : {100, 1000, 1 << 30}) {
    Communicator comm(join_world(), largest);
    ASSERT_GT(comm.ranks(), 1);
    exchange_strided_blocks(comm);
  }
}

TEST(DISABLED_OnMpi, AMessageMayPassTwoGibibytes) {
  Communicator comm(join_world());
  ASSERT_EQ(comm.ranks(), 2);
  std::vector<Index> words((Index{1} << 28) + 12345);
  if (comm.is_rank0()) std::iota(words.begin(), words.end(), 0);
  Exchange exchange{"large"};
  (comm.is_rank0() ? exchange.sends : exchange.receives)
      .push_back({1 - comm.rank(), {words.data(), DType::i64, {std::ssize(words)}}});
  comm.run(exchange);
  const Index* got = words.data();
  for (Index i = 0; i < std::ssize(words); i += 5) ASSERT_TRUE(got[i] == i);
}

}  // namespace
}  // namespace turnout::testing
