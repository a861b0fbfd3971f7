#include "ops/gemm.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "ops/elementwise.h"
#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

class Gemm : public KernelTest {
 protected:
  // As stored or transposed, and inside a wider matrix whose other columns are NaN.
  Tensor strided(Index rows, Index columns, DType type) {
    const bool transposed = between(0, 1) == 1;
    if (transposed) std::swap(rows, columns);
    const Tensor view = empty({rows, columns + 3}, type).slice(1, 1, columns);
    const Tensor values = random({rows, columns}, type);
    for (Index row = 0; row < rows; ++row) copy(context, values[row], view[row]);
    return transposed ? view.transposed() : view;
  }

  void check_groups(const std::vector<Index>& sizes, Index in, Index out, Index spare_rows) {
    SCOPED_TRACE(::testing::PrintToString(sizes) + Shape({in, out}).to_string());
    const Index groups = std::ssize(sizes);
    const Index used = std::accumulate(sizes.begin(), sizes.end(), Index{0});
    const Tensor offsets = offsets_of(sizes);
    const Tensor input = random({used + spare_rows, in});
    const Tensor d_out = random({used + spare_rows, out});
    fill(context, input.slice(0, used, spare_rows), NAN);
    fill(context, d_out.slice(0, used, spare_rows), NAN);
    const Tensor weights = random({groups, out, in});
    const Tensor result = empty(d_out.shape());
    const Tensor d_input = empty(input.shape());
    const Tensor d_weights = empty(weights.shape(), DType::f32);
    const Tensor d_weights_sum = random(weights.shape(), DType::f32);

    Array x = input, dy = d_out, w = weights, want_sum = d_weights_sum;
    Array want_y(dy.shape()), want_dx(x.shape()), want_dw(w.shape());
    for (Index g = 0, row = 0; g < groups; ++g) {
      for (const Index end = row + sizes[g]; row < end; ++row) {
        for (Index o = 0; o < out; ++o) {
          for (Index i = 0; i < in; ++i) {
            want_y(row, o) += x(row, i) * w(g, o, i);
            want_dx(row, i) += dy(row, o) * w(g, o, i);
            want_dw(g, o, i) += dy(row, o) * x(row, i);
          }
        }
      }
    }
    for (Index i = 0; i < weights.elements(); ++i) want_sum(i) += want_dw(i);

    run_on_any_threads({result, d_input, d_weights, d_weights_sum}, [&](Context& own) {
      grouped_forward(own, input, weights, offsets, result);
      grouped_input_gradient(own, d_out, weights, offsets, d_input);
      grouped_weight_gradient(own, {d_out}, {input}, offsets, d_weights, Write::overwrite);
      grouped_weight_gradient(own, {d_out}, {input}, offsets, d_weights_sum, Write::accumulate);
    });
    EXPECT_TRUE(close(result, want_y, tolerance(1)));
    EXPECT_TRUE(close(d_input, want_dx, tolerance(1)));
    EXPECT_TRUE(close(d_weights, want_dw, tolerance(0)));
    EXPECT_TRUE(close(d_weights_sum, want_sum, tolerance(0)));
    EXPECT_TRUE(close(result.slice(0, used, spare_rows), Array(Shape{spare_rows, out}), 0));
    EXPECT_TRUE(close(d_input.slice(0, used, spare_rows), Array(Shape{spare_rows, in}), 0));
    for (Index g = 0; g < groups; ++g) {
      if (sizes[g] > 0) continue;
      EXPECT_TRUE(close(d_weights[g], Array(Shape{out, in}), 0));
      for (Index i = g * out * in; i < (g + 1) * out * in; ++i) {
        ASSERT_EQ(d_weights_sum.data<float>()[i], want_sum(i));
      }
    }
  }
};

TEST_P(Gemm, RandomGroupsMatchTheReference) {
  for (int trial = 0; trial < 12; ++trial) {
    std::vector<Index> sizes(between(1, 5));
    for (Index& size : sizes) size = between(0, 2) == 0 ? 0 : between(1, 30);
    check_groups(sizes, between(1, 90), between(1, 90), between(0, 3));
  }
}

TEST_P(Gemm, EachAxisCrossesItsBlocks) {
  check_groups({3, 1031, 0}, 9, 17, 1);
  check_groups({7, 2}, 1061, 13, 0);
  check_groups({2, 13}, 21, 1043, 2);
  check_groups({7}, 530, 270, 0);
}

TEST_P(Gemm, NothingToMultiply) {
  check_groups({0, 0, 0}, 5, 7, 0);
  check_groups({0, 0, 0}, 5, 7, 4);
  check_groups({0, 1, 0}, 1, 1, 0);
  check_groups({2, 3}, 0, 4, 1);
  check_groups({}, 3, 4, 2);
}

TEST_P(Gemm, DenseProductTakesAnyLayoutAndMixedTypes) {
  for (int trial = 0; trial < 16; ++trial) {
    const Index rows = between(1, 110), depth = between(1, 40), columns = between(1, 80);
    const Tensor left = strided(rows, depth, trial % 4 == 1 ? DType::f32 : dtype());
    const Tensor right = strided(depth, columns, trial % 4 == 2 ? DType::f32 : dtype());
    const Tensor whole = random({rows, columns + 2}, DType::f32);
    Array a = left, b = right, want = whole;
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < columns; ++j) {
        for (Index k = 0; k < depth; ++k) want(i, j + 1) += a(i, k) * b(k, j);
      }
    }
    matmul(context, left, right, whole.slice(1, 1, columns), Write::accumulate);
    EXPECT_TRUE(close(whole, want, tolerance(0)));
  }
}

// Such an output is written past the cache, unless its rows do not start cache lines.
TEST_P(Gemm, ALargeOutputEqualsItsHalves) {
  constexpr Index kColumns = 2080;
  const Index half = (Index{9} << 20) / size_of(dtype()) / kColumns;
  const Tensor left = random({2 * half, 2}), right = random({2, kColumns});
  const Tensor whole = empty({2 * half, kColumns}), halves = empty(whole.shape());
  for (const Index skipped : {0, 1}) {
    const auto multiply = [&](const Tensor& out, Index first, Index rows) {
      matmul(context, left.slice(0, first, rows), right.slice(1, 0, kColumns - 3),
             out.slice(0, first, rows).slice(1, skipped, kColumns - 3));
    };
    multiply(whole, 0, 2 * half);
    for (const Index first : {Index{0}, half}) multiply(halves, first, half);
    EXPECT_EQ(std::memcmp(whole.data(), halves.data(), whole.bytes()), 0);
  }
}

// An operand is read in place only if its rows are whole, aligned words.
TEST_P(Gemm, WhereAnOperandLiesChangesNoBit) {
  const Tensor left = random({13, 70}), right = random({70, 67});
  const Tensor want = empty({13, 67}), got = empty({13, 67});
  matmul(context, left, right, want);
  for (const auto& [before, after] : {std::pair(0, 1), {1, 1}, {2, 0}}) {
    const Tensor moved = empty({13, before + 70 + after}).slice(1, before, 70);
    copy_part(context, left, moved);
    matmul(context, moved, right, got);
    EXPECT_EQ(std::memcmp(got.data(), want.data(), want.bytes()), 0);
  }
}

TEST_P(Gemm, BadArgumentsAreNamed) {
  const Tensor input = random({6, 4});
  const Tensor weights = random({2, 3, 4});
  const auto with = [&](const std::vector<Index>& offsets, Index out_columns) {
    return [&, offsets, out_columns] {
      grouped_forward(context, input, weights, integers(offsets), empty({6, out_columns}));
      context.backend().synchronize();
    };
  };
  const auto words = [&](const char* on_cpu, int group) {
    return is_on_gpu() ? "pass the rows at group " + std::to_string(group) : on_cpu;
  };
  EXPECT_TRUE(refuses(with({0, 4, 2}, 3), words("offsets fall from 4 to 2", 1)));
  EXPECT_TRUE(refuses(with({0, -1, 2}, 3), words("offsets fall", 0)));
  EXPECT_TRUE(refuses(with({1, 2, 3}, 3), words("offsets must start at 0", 0)));
  EXPECT_TRUE(refuses(with({0, 4, 7}, 3), words("only 6 rows", 1)));
  EXPECT_TRUE(refuses(with({0, 6}, 3), "weights has shape [2, 3, 4]"));
  EXPECT_TRUE(refuses(with({0, 3, 6}, 5), "out has shape [6, 5]"));
}

TURNOUT_ON_EVERY_KERNEL(Gemm);

}  // namespace
}  // namespace turnout::testing
