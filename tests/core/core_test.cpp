#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arena.h"
#include "core/random.h"
#include "support/reference.h"

namespace turnout::testing {
namespace {

TEST(Arena, AScopeGivesItsMemoryBack) {
  Arena arena;
  const Tensor kept = arena.allocate("kept", DType::f32, {3});
  const std::byte* first = nullptr;
  {
    const Arena::Scope scope(arena);
    first = arena.allocate("temporary", DType::bf16, {1000}).data();
    arena.allocate("larger than a block", DType::f32, {Index{9} << 20});
  }
  EXPECT_GE(first, kept.data() + kept.bytes());
  EXPECT_EQ(arena.allocate("next", DType::i64, {1}).data(), first);
}

TEST(Arena, ImpossibleSizesAreRefused) {
  Arena arena(host_memory(), Mode::dry_run);
  const Index huge = Index{1} << 31;
  EXPECT_TRUE(
      refuses([&] { arena.allocate("x", DType::f32, {huge, huge, huge}); }, "cannot exist"));
  EXPECT_EQ(arena.allocate("x", DType::bf16, {huge, 3}).bytes(), 6 * huge);
}

TEST(Random, EverySizeIsPermuted) {
  for (const Index size : {1, 2, 3, 4, 5, 16, 17, 255, 1000}) {
    std::vector<Index> places(size), in_order(size);
    std::iota(in_order.begin(), in_order.end(), 0);
    for (Index i = 0; i < size; ++i) places[i] = CounterRng(7, 0, "test").permuted(i, size);
    EXPECT_TRUE(size < 16 || places != in_order);
    std::ranges::sort(places);
    EXPECT_EQ(places, in_order);
  }
}

TEST(Random, NormalNumbersHaveTheRightMoments) {
  constexpr int kPairs = 20000;
  double sum = 0, squares = 0, fourths = 0, gemms = 0;
  for (int i = 0; i < kPairs; ++i) {
    const auto [a, b] = CounterRng(1, 2, "test").normal_pair(i);
    sum += a + b;
    squares += a * a + b * b;
    fourths += std::pow(a, 4) + std::pow(b, 4);
    gemms += a * b;
  }
  // Four standard errors each.
  EXPECT_NEAR(sum / (2 * kPairs), 0, 0.02);
  EXPECT_NEAR(squares / (2 * kPairs), 1, 0.03);
  EXPECT_NEAR(fourths / (2 * kPairs), 3, 0.2);
  EXPECT_NEAR(gemms / kPairs, 0, 0.03);
}

TEST(Random, SeedStepAndPurposeEachMatter) {
  const auto bits = CounterRng(1, 2, "a").bits(0);
  EXPECT_NE(CounterRng(2, 2, "a").bits(0), bits);
  EXPECT_NE(CounterRng(1, 3, "a").bits(0), bits);
  EXPECT_NE(CounterRng(1, 2, "b").bits(0), bits);
  EXPECT_NE(CounterRng(2, 1, "a").bits(0), bits);
}

}  // namespace
}  // namespace turnout::testing
