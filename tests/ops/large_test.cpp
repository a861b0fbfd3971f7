// These need gigabytes, so tests/slow/test_large.py starts them.

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "backend/factory.h"
#include "ops/permute.h"

namespace turnout::testing {
namespace {

TEST(DISABLED_Large, RowsTravelPastTwoToThe31Elements) {
  constexpr Index kRows = 300'000, kWidth = 7168, kMarked = 200;
  static_assert((kRows - kMarked) * kWidth > Index{1} << 31);
  Context context = cpu_context(2);
  Arena arena;
  const Tensor tokens = arena.allocate("tokens", DType::bf16, {kRows, kWidth});
  const Tensor packed = arena.allocate("packed", DType::bf16, {kRows, kWidth});
  for (Index i = 0; i < kMarked; ++i)
    std::fill_n(tokens.row<Bf16>(kRows - kMarked + i), kWidth,
                Bf16::round(static_cast<float>(i + 1)));
  std::vector<Index> picks(kRows);
  std::iota(picks.begin(), picks.end(), 0);
  std::reverse(picks.end() - kMarked, picks.end());
  gather_rows(context, tokens, {picks.data(), DType::i64, {kRows}}, packed);

  for (Index row = 0; row < kRows; row += 5) picks[row] = -1;
  sum_rows(context, packed, {picks.data(), DType::i64, {kRows, 1}}, tokens);
  for (Index i = 0; i < kMarked; ++i) {
    for (const Index column : {Index{0}, kWidth - 1})
      EXPECT_EQ(tokens.row<Bf16>(kRows - kMarked + i)[column].widen(), i % 5 == 0 ? 0 : i + 1);
  }
}

}  // namespace
}  // namespace turnout::testing
