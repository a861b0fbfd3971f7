#include "backend/cpu/gemm/partition.h"

#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <ranges>

#include "backend/cpu/parallel.h"
#include "backend/factory.h"
#include "core/random.h"
#include "ops/attention.h"

namespace turnout::cpu {
namespace {

using Spans = std::vector<std::vector<OutputTile>>;

Spans partitioned(const Simd& simd, const std::vector<Index>& rows, Index columns, Index depth,
                  int threads) {
  TileJob job{.simd = simd, .kernel = simd.micro_kernel(true), .columns = columns, .sides = 1};
  for (const Index each : rows) job.groups.push_back({0, each, {{}, {}, depth}});
  const Partition partition(job, threads);
  Spans spans(partition.spans());
  for (Index number = 0; number < partition.spans(); ++number) {
    Partition::Span span = partition.span(number);
    while (const auto tile = partition.take_tile(span)) spans[number].push_back(*tile);
  }
  return spans;
}

// All outputs over those of the busiest thread, if each span goes to the thread that has fewest.
double speed_up(const Spans& spans, int threads) {
  std::vector<Index> loads(threads);
  for (const auto& span : spans) {
    Index& least = *std::ranges::min_element(loads);
    for (const OutputTile& tile : span) least += tile.rows * tile.columns;
  }
  return static_cast<double>(std::reduce(loads.begin(), loads.end())) /
         static_cast<double>(std::ranges::max(loads));
}

TEST(Partition, EveryOutputIsInOneTileOfOneSpan) {
  const CounterRng random(0, 0, "partition");
  Index draws = 0;
  const auto below = [&](Index end) { return static_cast<Index>(random.bits(draws++) % end); };
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<Index> rows(1 + below(4));
    for (Index& each : rows) each = below(3) == 0 ? below(3) : below(1700);
    const Index columns = 1 + below(600);
    const Simd& simd = *runnable_simd()[trial % runnable_simd().size()];
    const Spans spans =
        partitioned(simd, rows, columns, below(2) * below(9000), static_cast<int>(1 + below(130)));
    std::map<std::pair<Index, Index>, Index> covered;  // The columns so far, by group and row.
    for (const OutputTile& tile : std::views::join(spans)) {
      ASSERT_TRUE(tile.rows > 0 && tile.rows <= kMostTileRows && tile.columns <= kMostBlockColumns);
      ASSERT_LE(tile.row + tile.rows, rows[tile.group]);
      for (Index row = tile.row; row < tile.row + tile.rows; ++row)
        ASSERT_EQ(std::exchange(covered[{tile.group, row}], tile.column + tile.columns),
                  tile.column);
    }
    ASSERT_EQ(std::ssize(covered), std::reduce(rows.begin(), rows.end()));
    for (const auto& [row, end] : covered) ASSERT_EQ(end, columns);
  }
}

TEST(Partition, SixtyFourThreadsGetEqualWork) {
  std::vector<Index> skewed(32, 90);
  skewed[5] = 9000;
  for (const Simd* simd : runnable_simd()) {
    SCOPED_TRACE(simd->name);
    EXPECT_GT(speed_up(partitioned(*simd, {1000}, 1024, 1024, 64), 64), 48);
    EXPECT_GT(speed_up(partitioned(*simd, {4096}, 512, 512, 64), 64), 48);
    EXPECT_GT(speed_up(partitioned(*simd, skewed, 512, 1024, 64), 64), 48);
  }
}

TEST(Partition, OneHeadOfOneDocumentIsManyTasksInBothPasses) {
  Context context = cpu_context(64);
  Arena arena = context.new_arena();
  constexpr Index kTokens = 1024;
  const auto heads = [&] {
    const Tensor tensor = arena.allocate("test", DType::f32, {kTokens, 1, 2});
    std::fill_n(tensor.data<float>(), tensor.elements(), 0);
    return tensor;
  };
  std::array<Index, 2> offsets{0, kTokens};
  const Attention attention{heads(), heads(),
                            heads(), {{offsets.data(), DType::i64, {2}}, kTokens},
                            heads(), arena.allocate("test", DType::f32, {1, kTokens}),
                            1};
  static std::vector<Index> counts;
  counts.clear();
  set_region_runner(
      [](const Place&, Index tasks, FunctionRef<void(Index)>) { counts.push_back(tasks); });
  attention_forward(context, attention);
  attention_backward(context, attention, heads(), {heads(), heads(), heads()});
  set_region_runner(nullptr);
  EXPECT_GE(counts.at(0), 12);
  EXPECT_GE(counts.at(1), 24);
}

}  // namespace
}  // namespace turnout::cpu
