#include "ops/elementwise.h"

#include <cmath>
#include <cstring>

#include "backend/factory.h"
#include "ops/adamw.h"
#include "ops/linear.h"
#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

using Elementwise = KernelTest;

TEST_P(Elementwise, ExponentialIsAccurateOverItsRange) {
  if (is_on_gpu()) return;  // A GPU has an instruction for the exponential.
  std::vector<float> x(3001), y(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = -86.9F + 0.058F * static_cast<float>(i);
  GetParam().simd->exponentiate(x.data(), 1, 0, y.data(), std::ssize(x));
  for (std::size_t i = 0; i < x.size(); ++i) ASSERT_NEAR(y[i] / std::exp(double{x[i]}), 1, 3e-7);

  x = {-INFINITY, -1e30F, -88, 0, NAN};
  GetParam().simd->exponentiate(x.data(), 1, 0, y.data(), 5);
  EXPECT_EQ(std::vector(y.begin(), y.begin() + 4), (std::vector<float>{0, 0, 0, 1}));
  EXPECT_TRUE(std::isnan(y[4]));
}

TEST_P(Elementwise, RoundingIsToNearestEven) {
  std::vector<float> values{1 + 0x1p-8F, 1 + 0x3p-8F, -1 - 0x1.01p-8F, 3.4e38F, NAN};
  const Tensor rounded = empty({5}, DType::bf16);
  const Tensor wide = empty({5}, DType::f32);
  std::ranges::copy(values, wide.data<float>());
  copy(context, wide, rounded);
  const std::vector<float> want{1, 1 + 0x1p-6F, -1 - 0x1p-7F, INFINITY};
  for (int i = 0; i < 4; ++i) {
    EXPECT_EQ(rounded.data<Bf16>()[i].widen(), want[i]);
    EXPECT_EQ(Bf16::round(values[i]).widen(), want[i]);
  }
  EXPECT_TRUE(std::isnan(rounded.data<Bf16>()[4].widen()));
}

TEST_P(Elementwise, SlicesOfAnyAlignmentAreCopiedScaledAndFilled) {
  for (const auto& [from, to, size] :
       {std::array<Index, 3>{0, 0, 4104}, {3, 3, 4101}, {1, 2, 4099}, {5, 5, 3}, {2, 2, 0}}) {
    const Tensor input = random({from + size}, DType::f32).slice(0, from, size);
    const Tensor whole = random({to + size + 9}), out = whole.slice(0, to, size);
    Array x = input, want = whole;
    run_on_any_threads({whole}, [&](Context& own) {
      copy(own, input, out, Write::accumulate);
      scale_in_place(own, out, -2);
    });
    for (Index i = 0; i < size; ++i) want(to + i) = -2 * (want(to + i) + x(i));
    EXPECT_TRUE(close(whole, want, tolerance(1)));
    for (const float value : {1.5F, 0.0F}) {
      fill(context, out, value);
      for (Index i = 0; i < size; ++i) want(to + i) = value;
      EXPECT_TRUE(close(whole, want, 0));
    }
  }
  const Tensor ids = integers({1, 2, 3, 4});
  fill(context, ids.slice(0, 1, 2), -1);
  EXPECT_EQ(std::vector(ids.data<Index>(), ids.data<Index>() + 4),
            (std::vector<Index>{1, -1, -1, 4}));
}

TEST_P(Elementwise, PartsOfHeadsAreCopiedSpreadAndSummed) {
  for (const auto& [from, to, first, width] : {std::array<Index, 4>{3, 3, 8, 16},
                                               {3, 3, 1, 13},
                                               {1, 4, 8, 12},
                                               {4, 1, 0, 16},
                                               {70, 70, 8, 64}}) {
    const Index tokens = from > 4 ? 2 : 90;
    const Tensor input = random({tokens, from, width + 8}).slice(2, first, width);
    const Tensor whole = random({tokens, to, width + 16}, DType::f32);
    Array x = input, want = whole;
    run_on_any_threads({whole},
                       [&](Context& own) { copy_part(own, input, whole.slice(2, first, width)); });
    for (Index i = 0; i < tokens * to * width; ++i) {
      const Index token = i / width / to, head = i / width % to, column = i % width;
      double& sum = want(token, head, first + column) = x(token, head % from, column);
      for (Index other = to; other < from; ++other) sum += x(token, other, column);
    }
    EXPECT_TRUE(close(whole, want, tolerance(0)));
  }
}

TEST_P(Elementwise, RandomValuesDoNotDependOnTheBackEnd) {
  // In one case the tensor is longer than a GPU uploads at once.
  const Index size = GetParam().name == "gpu_bf16_plain" ? (Index{1} << 22) + 5 : 1001;
  const Tensor got = empty({size}), want = empty({size});
  const CounterRng stream(3, 0, "weights");
  fill_normal(context, got, stream, 0.02F, 7);
  Context host = cpu_context(1);
  fill_normal(host, {want.data(), dtype(), {size}}, stream, 0.02F, 7);
  EXPECT_EQ(std::memcmp(got.data(), want.data(), got.bytes()), 0);
}

TEST_P(Elementwise, ColumnsAreSummed) {
  for (const auto& [rows, first, width] :
       {std::array<Index, 3>{0, 0, 5}, {37, 8, 72}, {300, 1, 131}, {33000, 0, 2}}) {
    const Tensor terms = random({rows, first + width}).slice(1, first, width);
    const Tensor sums = empty({width}, DType::f32);
    run_on_any_threads({sums}, [&](Context& own) {
      sum_columns(own, terms, sums, Write::overwrite);
      sum_columns(own, terms, sums, Write::accumulate);
    });
    Array x = terms, want(sums.shape());
    for (Index i = 0; i < rows * width; ++i) want(i % width) += 2 * x(i);
    EXPECT_TRUE(close(sums, want, tolerance(0)));
  }
}

TEST_P(Elementwise, SumOfSquaresTakesManySlicesOfAnyAlignment) {
  std::vector<Tensor> tensors;
  double want = 0;
  for (Index i = 0; i < 140; ++i) {
    const Index size = i == 3 ? 33001 : i % 20;
    // The long slice is faint, so that one element of a short one still shows in the sum.
    tensors.push_back(random({i % 8 + size + 8}, i == 3 ? 0.1F : 1).slice(0, i % 8, size));
    want += inner_product(tensors.back(), tensors.back());
  }
  const Tensor sum = empty({1}, DType::f64);
  run_on_any_threads({sum}, [&](Context& own) { sum_of_squares(own, tensors, sum); });
  EXPECT_NEAR(*sum.data<double>() / want, 1, tolerance(0));
  sum_of_squares(context, {}, sum);
  EXPECT_EQ(*sum.data<double>(), 0);
}

TEST_P(Elementwise, SumOfSquaresSeesEveryElement) {
  const std::vector<Tensor> tensors{random({3, 7001}), random({0}), random({5})};
  const double want = inner_product(tensors[0], tensors[0]) + inner_product(tensors[2], tensors[2]);
  const Tensor sum = empty({1}, DType::f64);
  sum_of_squares(context, tensors, sum);
  EXPECT_NEAR(*sum.data<double>() / want, 1, tolerance(0));
  fill(context, tensors[2].slice(0, 4, 1), NAN);
  sum_of_squares(context, tensors, sum);
  EXPECT_TRUE(std::isnan(*sum.data<double>()));
}

TEST_P(Elementwise, AdamWMatchesTheReference) {
  const AdamWStep step{3, 0.01, 0.9, 0.95, 1e-3, 0.1, 0.5};
  std::vector<AdamWTensors> parameters;
  std::vector<Tensor> outputs;
  std::vector<Array> want;
  // A size, and where the weight with its moments, the gradient and the rounded copy start.
  std::vector<std::array<Index, 4>> slices{
      {8200, 0, 0, 0}, {4102, 1, 1, 1}, {4100, 0, 0, 3}, {4099, 0, 2, 2}};
  slices.resize(70, {13, 0, 0, 0});
  for (const auto& [n, first, gradient_first, rounded_first] : slices) {
    const auto f32 = [&](Index at) { return random({at + n}, DType::f32).slice(0, at, n); };
    const AdamWTensors p{f32(first),
                         f32(gradient_first),
                         f32(first),
                         f32(first),
                         empty({rounded_first + n}, DType::bf16).slice(0, rounded_first, n),
                         n < 4102};
    for (Index i = 0; i < n; ++i) p.square_mean.data<float>()[i] *= p.square_mean.data<float>()[i];
    Array w = p.weight, g = p.gradient, m = p.mean, v = p.square_mean;
    for (Index i = 0; i < n; ++i) {
      m(i) = 0.9 * m(i) + 0.1 * (0.5 * g(i));
      v(i) = 0.95 * v(i) + 0.05 * std::pow(0.5 * g(i), 2);
      w(i) *= p.decays ? 1 - 0.01 * 0.1 : 1;
      w(i) -=
          0.01 * m(i) / (1 - std::pow(0.9, 3)) / (std::sqrt(v(i) / (1 - std::pow(0.95, 3))) + 1e-3);
    }
    parameters.push_back(p);
    outputs.insert(outputs.end(), {p.weight, p.mean, p.square_mean, p.rounded});
    want.insert(want.end(), {w, m, v, w});
  }
  run_on_any_threads(outputs, [&](Context& own) { adamw_update(own, parameters, step); });
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    EXPECT_TRUE(close(outputs[i], want[i], rounding_of(outputs[i].dtype()) + 2e-7));
  }
}

TURNOUT_ON_EVERY_KERNEL(Elementwise);

}  // namespace
}  // namespace turnout::testing
