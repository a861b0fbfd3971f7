#include "ops/gemm.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "backend/cuda/gemm/instances.h"
#include "emulator/emulator.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

// Adds factor · left · right.
void add_gemm(Array left, Array right, double factor, Array& sum) {
  for (Index i = 0; i < sum.size(0); ++i) {
    for (Index j = 0; j < sum.size(1); ++j) {
      for (Index k = 0; k < left.size(1); ++k) sum(i, j) += factor * left(i, k) * right(k, j);
    }
  }
}

class Gemm : public KernelTest {
 protected:
  // Expects those libraries to have run on a GPU with its fast kernels, and none without them.
  void expect_libraries(const std::set<std::string>& names, const std::function<void()>& work) {
    if (!is_on_gpu()) return work();
    emulator::take_statistics();
    work();
    std::set<std::string> ran = emulator::take_statistics().kernels;
    const bool ran_plain = ran.contains("turnout::cuda::PlainGemm");
    std::erase_if(ran, [](const std::string& name) { return name.starts_with("turnout"); });
    const bool uses_them = GetParam().fast.dense && !names.empty();
    EXPECT_EQ(ran, uses_them ? names : std::set<std::string>());
    EXPECT_EQ(ran_plain, !uses_them);
  }

  // A matrix whose rows, or columns, start on 16 bytes whatever their length. The padding is NaN.
  Tensor padded(Index rows, Index columns, DType type, bool transposed = false) {
    if (transposed) std::swap(rows, columns);
    const Tensor view = empty({rows, round_up(columns, 8) + 8}, type).slice(1, 0, columns);
    copy_part(context, random({rows, columns}, type), view);
    return transposed ? view.transposed() : view;
  }

  void check_dense(const Tensor& left, const Tensor& right, const Tensor& out, Write write) {
    Array want = write == Write::accumulate ? Array(out) : Array(out.shape());
    add_gemm(left, right, 1, want);
    if (write == Write::overwrite && out.elements() > 0) {
      for (Index row = 0; row < out.size(0); ++row) fill(context, out[row], NAN);
    }
    matmul(context, left, right, out, write);
    EXPECT_TRUE(close(out, want, rounding_of(out.dtype()) + tolerance(0)));
  }

  // A matrix, as stored or transposed, inside a wider one whose other columns are NaN.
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
    const Tensor d_weights_rounded = empty(weights.shape());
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

    run_on_any_threads(
        {result, d_input, d_weights, d_weights_rounded, d_weights_sum}, [&](Context& own) {
          grouped_forward(own, input, weights, offsets, result);
          grouped_input_gradient(own, d_out, weights, offsets, d_input);
          grouped_weight_gradient(own, {d_out}, {input}, offsets, d_weights, Write::overwrite);
          grouped_weight_gradient(own, {d_out}, {input}, offsets, d_weights_rounded,
                                  Write::overwrite);
          grouped_weight_gradient(own, {d_out}, {input}, offsets, d_weights_sum, Write::accumulate);
        });
    EXPECT_TRUE(close(result, want_y, tolerance(1)));
    EXPECT_TRUE(close(d_input, want_dx, tolerance(1)));
    EXPECT_TRUE(close(d_weights, want_dw, tolerance(0)));
    EXPECT_TRUE(close(d_weights_rounded, want_dw, tolerance(1)));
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

TEST_P(Gemm, AlignedGroupsReachEachCutlassGemm) {
  using enum cuda::GemmKind;
  const auto check = [&](const std::vector<Index>& sizes, Index in, Index out, Index spare_rows) {
    const Index rows = std::accumulate(sizes.begin(), sizes.end(), spare_rows);
    std::set<std::string> names;
    for (const auto gemm : {forward, input_gradient, weight_gradient, weight_gradient_f32}) {
      const Index n = gemm == forward ? out : in;
      const int instance = cuda::choose_instance(90, gemm, rows, std::ssize(sizes), n);
      const bool is_dense = sizes.size() == 1 && !cuda::is_weight_gradient(gemm);
      names.insert(is_dense ? "cuBLASLt" : "CUTLASS " + std::to_string(instance));
    }
    expect_libraries(names, [&] { check_groups(sizes, in, out, spare_rows); });
  };
  check({5, 0, 64, 1, 5}, 24, 40, 3);
  check({0, 131}, 8, 136, 0);
  check({0, 0}, 8, 8, 2);
  check({11}, 16, 24, 2);
  std::vector<Index> many(70);
  for (Index& size : many) size = between(0, 2);
  check(many, 8, 8, 1);
}

TEST_P(Gemm, GroupsThatEndOnATilesEdge) { check_groups({64, 0, 63, 1, 128, 65}, 3, 65, 64); }

TEST_P(Gemm, AWeightGradientFollowsPicksAndMayBeStoredTransposed) {
  const Tensor d_out = random({5, 16}), input = random({3, 8}), picks = integers({2, 0, 2, 1, 0});
  const Tensor places = integers({1, 4, 3, -1, 0, 2}).reshaped({3, 2});
  Array dy = d_out, x = input, want(Shape{2, 16, 8});
  for (Index row = 0; row < 5; ++row) {
    for (Index at = 0; at < 128; ++at) {
      want(row / 3, at / 8, at % 8) += dy(row, at / 8) * x(picks.data<Index>()[row], at % 8);
    }
  }
  for (const RowSource& source : {RowSource{input, picks}, RowSource{input, picks, places}}) {
    const Tensor got = empty({2, 8, 16}, DType::f32).transposed();
    grouped_weight_gradient(context, {d_out}, source, offsets_of({3, 2}), got, Write::overwrite);
    EXPECT_TRUE(close(got, want, tolerance(0)));
  }
}

TEST_P(Gemm, NothingToMultiply) {
  check_groups({0, 0, 0}, 5, 7, 0);
  check_groups({0, 0, 0}, 5, 7, 4);
  check_groups({0, 1, 0}, 1, 1, 0);
  check_groups({2, 3}, 0, 4, 1);
  check_groups({}, 3, 4, 2);
}

TEST_P(Gemm, DenseGemmTakesAnyLayoutAndMixedTypes) {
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

TEST_P(Gemm, AlignedMatricesOfOddSizesReachCublasLt) {
  for (int trial = 0; trial < 64; ++trial) {
    SCOPED_TRACE(trial);
    const auto has = [&](int bit) { return (trial >> bit & 1) == 1; };
    const auto type = [&](int bit) { return has(bit) ? DType::f32 : dtype(); };
    const Index m = between(1, 9), n = between(1, 9), k = between(1, 9);
    const Tensor left = padded(m, k, type(0), has(3)), right = padded(k, n, type(1), has(4));
    const Tensor out = padded(m, n, type(2));
    expect_libraries({"cuBLASLt"}, [&] {
      check_dense(left, right, out, has(5) ? Write::accumulate : Write::overwrite);
    });
  }
}

TEST_P(Gemm, OneMisalignedMatrixIsEnoughForThePlainKernel) {
  for (int moved = 0; moved < 3; ++moved) {
    const auto matrix = [&](int which) {
      return padded(8, 9, dtype()).slice(1, which == moved ? 1 : 0, 8);
    };
    expect_libraries({}, [&] { check_dense(matrix(0), matrix(1), matrix(2), Write::overwrite); });
  }
}

TEST_P(Gemm, ALongSumIntoAFewOutputs) {
  for (const Write write : {Write::overwrite, Write::accumulate}) {
    check_dense(random({1571, 3}, DType::f32).transposed(), random({1571, 67}), random({3, 67}),
                write);
  }
}

TEST_P(Gemm, DenseGemmsWithAnEmptyAxis) {
  for (const Write write : {Write::overwrite, Write::accumulate}) {
    check_dense(random({8, 0}), random({0, 8}), random({8, 8}), write);
    check_dense(random({0, 8}), random({8, 8}), random({0, 8}), write);
    check_dense(random({8, 8}), random({8, 0}), random({8, 0}), write);
  }
}

TEST_P(Gemm, AProjectionAddsItsAdapterAndItsBias) {
  for (int trial = 0; trial < 16; ++trial) {
    SCOPED_TRACE(trial);
    const auto has = [&](int bit) { return (trial >> bit & 1) == 1; };
    const Index odd = has(0) ? 3 : 0, rows = 11, in = 24 + odd, outs = 72 + odd, rank = 8 - odd;
    Projection projection{random({1, outs, in})};
    if (has(1))
      projection = {projection.weight, random({1, rank, in}), random({1, outs, rank}), 0.3F};
    const Tensor bias = has(2) ? random({outs}, DType::f32) : Tensor();
    const Tensor input = random({rows, in}), out = random({rows, outs});
    const Tensor low_rank = has(1) ? empty({rows, rank}) : Tensor();
    Array want = has(3) ? Array(out) : Array(out.shape()), want_low(Shape{rows, rank});
    const auto run = [&](Context& own) {
      project(own, projection, bias, input, low_rank, out,
              has(3) ? Write::accumulate : Write::overwrite);
    };
    expect_libraries(odd == 0 ? std::set<std::string>{"cuBLASLt"} : std::set<std::string>(),
                     [&] { run_on_any_threads({out}, run); });
    add_gemm(input, projection.weight.dense()[0].transposed(), 1, want);
    if (has(1)) {
      add_gemm(input, projection.lora_a[0].transposed(), projection.lora_scale, want_low);
      EXPECT_TRUE(close(low_rank, want_low, tolerance(1)));
      add_gemm(low_rank, projection.lora_b[0].transposed(), 1, want);
    }
    for (Index i = 0; bias && i < rows * outs; ++i) want(i) += bias.data<float>()[i % outs];
    EXPECT_TRUE(close(out, want, tolerance(has(1) ? 2 : 1)));
  }
}

// The bias cancels all but a hundredth of the GEMM, so rounding either of them first would show.
TEST_P(Gemm, ABiasIsAddedBeforeRounding) {
  const Tensor input = random({1, 16}), weight = random({1, 8, 16});
  const Tensor bias = empty({8}, DType::f32), out = empty({1, 8});
  Array want(out.shape());
  add_gemm(input, weight[0].transposed(), 1, want);
  for (Index i = 0; i < 8; ++i) want(i) += bias.data<float>()[i] = -0.99F * want(i);
  project(context, {weight}, bias, input, {}, out, Write::overwrite);
  EXPECT_TRUE(close(out, want, rounding_of(dtype()) + 100 * tolerance(0)));
}

TEST_P(Gemm, AGpusWorkspaceIsTheDryRunsAndNeverGrowsWithFewerTokens) {
  if (!is_on_gpu()) return;
  // The router's three GEMMs, a projection with all it can have, and the grouped GEMMs.
  const auto peak = [&](int gemm, Mode mode, Index tokens, Index skipped) {
    Context own = context.in_mode(mode);
    Arena tensors = own.new_arena();
    const auto matrix = [&](Index rows, Index columns, DType type) {
      return tensors.allocate("test", type, {rows, columns + 8}).slice(1, skipped, columns);
    };
    const auto stack = [&](Index count, Index rows, Index columns) {
      return tensors.allocate("test", dtype(), {count, rows, columns});
    };
    const Tensor x = matrix(tokens, 16, dtype()), y = matrix(tokens, 8, dtype());
    const Tensor logits = matrix(tokens, 8, DType::f32), router = matrix(8, 16, DType::f32);
    const Tensor offsets = offsets_of({0, tokens});
    if (gemm == 0) matmul(own, x, router.transposed(), logits);
    if (gemm == 1) matmul(own, logits, router, x);
    if (gemm == 2) matmul(own, logits.transposed(), x, router);
    if (gemm == 3) {
      project(own, {stack(1, 8, 16), stack(1, 8, 16), stack(1, 8, 8)},
              tensors.allocate("test", DType::f32, {8}), x, matrix(tokens, 8, dtype()), y,
              Write::overwrite);
    }
    if (gemm == 4) grouped_forward(own, x, stack(2, 8, 16), offsets, y);
    if (gemm == 5) grouped_weight_gradient(own, {y}, {x}, offsets, stack(2, 8, 16), {});
    return own.workspace().peak_bytes();
  };
  for (int gemm = 0; gemm < 6; ++gemm) {
    Index larger = peak(gemm, Mode::dry_run, 100000, 0);
    for (const Index tokens : {1030, 37, 1, 0}) {
      const Index planned = peak(gemm, Mode::dry_run, tokens, 0);
      EXPECT_LE(planned, std::exchange(larger, planned)) << gemm << " with " << tokens;
      EXPECT_EQ(peak(gemm, Mode::real, tokens, 0), planned) << gemm << " with " << tokens;
      EXPECT_EQ(peak(gemm, Mode::real, tokens, 1), planned) << gemm << " with " << tokens;
    }
  }
}

// Such an output gets non-temporal stores, unless its rows do not start cache lines.
TEST_P(Gemm, ALargeOutputEqualsItsHalves) {
  if (is_on_gpu()) return;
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

TEST_P(Gemm, AGpuTakesGroupsWithBadOffsetsAsEmpty) {
  if (!is_on_gpu()) return;
  const Tensor input = random({6, 8}), weights = random({3, 8, 8});
  for (const Index bad : {Index{7}, Index{1}, std::numeric_limits<Index>::min()}) {
    const Tensor offsets = integers({0, 2, bad, 6});
    const Tensor out = empty({6, 8}), d_weights = empty({3, 8, 8});
    grouped_forward(context, input, weights, offsets, out);
    grouped_weight_gradient(context, {input}, {input}, offsets, d_weights, Write::overwrite);
    EXPECT_TRUE(refuses([&] { context.backend().synchronize(); }, "pass the rows at group 1"));
    EXPECT_TRUE(close(out, Array(out.shape()), 0));
    EXPECT_TRUE(close(d_weights, Array(d_weights.shape()), 0));
  }
}

TEST_P(Gemm, WhileDecodingARowIsRightWhateverTheOtherRows) {
  context.set_decoding(true);
  for (int trial = 0; trial < 6; ++trial) {
    const Index rows = trial == 0 ? 67 : between(2, 9), n = trial == 1 ? 261 : between(1, 21);
    const Index k = trial < 2 ? between(1, 9) : between(1, 300);
    const Tensor left = padded(rows, k, dtype());
    const Tensor right =
        trial < 4 ? padded(k, n, trial == 3 ? DType::f32 : dtype(), true) : strided(k, n, dtype());
    const Tensor out = random({rows, n}, DType::f32), last = empty({1, n}, DType::f32);
    if (trial % 2 == 0) check_dense(left, right, out, Write::accumulate);
    check_dense(left, right, out, Write::overwrite);
    matmul(context, left.slice(0, rows - 1, 1), right, last);
    EXPECT_TRUE(close(last, out.slice(0, rows - 1, 1), 0));
  }
}

TURNOUT_ON_EVERY_KERNEL(Gemm);

}  // namespace
}  // namespace turnout::testing
