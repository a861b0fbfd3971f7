#include "ops/elementwise.h"

#include <cmath>

#include "ops/adamw.h"
#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

using Elementwise = KernelTest;

TEST_P(Elementwise, ExponentialIsAccurateOverItsRange) {
  if (is_on_gpu()) return;  // It has an instruction for this.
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
  for (const Index n : {8200, 13}) {
    const auto f32 = [&] { return random({n}, DType::f32); };
    const AdamWTensors p{f32(), f32(), f32(), f32(), empty({n}, DType::bf16), n == 13};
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
