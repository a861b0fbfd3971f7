#include "ops/permute.h"

#include <cmath>
#include <cstring>
#include <set>

#include "ops/elementwise.h"
#include "ops/route_pieces.h"
#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

class Permute : public KernelTest {
 protected:
  static std::vector<Index> values_of(const Tensor& tensor) {
    return {tensor.data<Index>(), tensor.data<Index>() + tensor.elements()};
  }

  void check_destinations(Index tokens, Index top_k, Index per_rank, Index ranks, bool to_all) {
    const Index most = to_all ? ranks : std::min(top_k, ranks);
    const Tensor chosen =
        random_integers(tokens * top_k, -1, per_rank * ranks - 1).reshaped({tokens, top_k});
    const Tensor destinations = empty({tokens, most}, DType::i64);
    const Tensor counts = empty({ranks, 2}, DType::i64);
    run_on_any_threads({destinations, counts}, [&](Context& own) {
      find_destinations(own, chosen, per_rank, to_all, destinations, counts);
    });
    std::vector<Index> want, want_counts(2 * ranks);
    for (Index token = 0; token < tokens; ++token) {
      std::set<Index> reached;
      for (const Index expert : values_of(chosen[token])) {
        if (expert < 0) continue;
        reached.insert(expert / per_rank);
        ++want_counts[2 * (expert / per_rank) + 1];
      }
      for (Index rank = 0; to_all && rank < ranks; ++rank) reached.insert(rank);
      for (const Index rank : reached) ++want_counts[2 * want.emplace_back(rank)];
      want.resize((token + 1) * most, -1);
    }
    EXPECT_EQ(values_of(destinations), want);
    EXPECT_EQ(values_of(counts), want_counts);
  }

  // Row 0 is NaN, and never picked.
  void check_sums(Index width, Index per_row, Index skipped, DType type, Write write) {
    SCOPED_TRACE(Shape({width, per_row, skipped}).to_string());
    const Tensor all = random({7, width + 8}), rows = all.slice(1, skipped, width);
    fill(context, all[0], NAN);
    const Tensor picks = random_integers(9 * per_row, 0, 6).reshaped({9, per_row});
    for (Index& pick : std::span(picks.data<Index>(), picks.elements())) pick -= pick == 0 ? 1 : 0;
    const Tensor out = random({9, width}, type);
    Array terms = rows, want = write == Write::accumulate ? Array(out) : Array(out.shape());
    for (Index at = 0; at < picks.elements(); ++at) {
      const Index pick = picks.data<Index>()[at];
      for (Index i = 0; pick >= 0 && i < width; ++i) want(at / per_row, i) += terms(pick, i);
    }
    run_on_any_threads({out}, [&](Context& own) { sum_rows(own, rows, picks, out, write); });
    EXPECT_TRUE(close(out, want, rounding_of(type) + tolerance(0)));
  }

  ::testing::AssertionResult reports(const std::function<void()>& call, const char* on_cpu,
                                     const char* on_gpu) {
    const auto finish = [&] {
      call();
      context.backend().synchronize();
    };
    return refuses(finish, is_on_gpu() ? on_gpu : on_cpu);
  }
};

TEST_P(Permute, EachTokenGoesOnceToTheRanksOfItsExperts) {
  for (const bool to_all : {false, true}) {
    check_destinations(300, 8, 3, 4, to_all);
    check_destinations(40, 3, 2, 300, to_all);
    check_destinations(0, 2, 2, 2, to_all);
  }
}

// Expert 0 stays at place 7. Expert 1 is divided 1 : 2 : 1 among places 3, 9 and 0.
TEST_P(Permute, AnyRunOfTokensIsDividedInThePlannedProportions) {
  constexpr Index kTokens = 200, kQuarter = kTickets / 4;
  const Tensor pieces =
      integers({0, 7, 4 * kQuarter, 3, 5 * kQuarter, 9, 7 * kQuarter, 0}).reshaped({4, 2});
  std::vector<Index> routes;
  for (Index token = 0; token < kTokens; ++token) routes.insert(routes.end(), {1, -1, 0});
  const Tensor chosen = integers(routes).reshaped({kTokens, 3});
  const Tensor places = empty(chosen.shape(), DType::i64);
  for (const Index first : {Index{0}, Index{12345}, Index{1} << 40}) {
    run_on_any_threads({places},
                       [&](Context& own) { place_routes(own, chosen, pieces, first, places); });
    std::multiset<Index> taken;
    for (Index token = 0; token < kTokens; ++token) {
      taken.insert(places.row<Index>(token)[0]);
      EXPECT_EQ(places.row<Index>(token)[1], -1);
      EXPECT_EQ(places.row<Index>(token)[2], 7);
    }
    for (const auto& [place, want] : {std::pair(3, 50), {9, 100}, {0, 50}})
      EXPECT_NEAR(static_cast<double>(taken.count(place)), want, 3);
  }
}

TEST_P(Permute, OnlyOwnRoutesAreKept) {
  const Tensor chosen = integers({3, 4, -1, 6, 7, 0}).reshaped({3, 2});
  keep_own_routes(context, chosen, 4, 3);
  EXPECT_EQ(values_of(chosen), (std::vector<Index>{-1, 0, -1, 2, -1, -1}));
}

TEST_P(Permute, GatheredRowsKeepTheirBits) {
  for (const DType type : {dtype(), DType::i64}) {
    for (const Index width : {0, 1, 2, 3, 8, 72, 2056}) {
      const Tensor input = type == DType::i64
                               ? random_integers(5 * width, -9, Index{1} << 50).reshaped({5, width})
                               : random({5, width});
      const Tensor picks = random_integers(11, 0, 4), out = empty({11, width}, type);
      gather_rows(context, input, picks, out);
      for (Index row = 0; row < 11; ++row) {
        EXPECT_EQ(std::memcmp(out.row(row), input.row(picks.data<Index>()[row]), out[row].bytes()),
                  0)
            << width;
      }
    }
  }
}

TEST_P(Permute, PickedRowsAreSummed) {
  for (const DType type : {dtype(), DType::f32}) {
    check_sums(2056, 5, 0, type, Write::overwrite);
    check_sums(72, 8, 0, type, Write::accumulate);
    check_sums(72, 2, 1, type, Write::overwrite);
    check_sums(3, 9, 0, type, Write::accumulate);
  }
}

TEST_P(Permute, NoRowsSumToZero) {
  const Tensor out = empty({2, 8});
  sum_rows(context, empty({0, 8}), integers({-1, -1}).reshaped({2, 1}), out);
  EXPECT_TRUE(close(out, Array(out.shape()), 0));
}

TEST_P(Permute, AnIdOutOfRangeIsReported) {
  const Tensor rows = random({3, 8}), out = empty({2, 8});
  const auto pair = [&](Index second) { return integers({0, second}).reshaped({2, 1}); };
  EXPECT_TRUE(reports([&] { gather_rows(context, rows, pair(3).flattened(), out); },
                      "picks[1] is 3", "row 3"));
  EXPECT_TRUE(reports([&] { gather_rows(context, rows, pair(-1).flattened(), out); },
                      "picks[1] is -1", "row -1"));
  EXPECT_TRUE(reports([&] { sum_rows(context, rows, pair(3), out); }, "picks[1] is 3", "row 3"));
  EXPECT_TRUE(reports([&] { sum_rows(context, rows, pair(-2), out); }, "picks[1] is -2", "row -2"));
  const Tensor destinations = empty({2, 1}, DType::i64), counts = empty({2, 2}, DType::i64);
  EXPECT_TRUE(reports([&] { find_destinations(context, pair(6), 3, false, destinations, counts); },
                      "chosen[1] is 6", "expert 6"));
}

TURNOUT_ON_EVERY_KERNEL(Permute);

}  // namespace
}  // namespace turnout::testing
