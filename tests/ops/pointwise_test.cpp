#include "ops/pointwise.h"

#include <algorithm>
#include <cmath>

#include "ops/elementwise.h"
#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

class Pointwises : public KernelTest {};

double plain_value(Pointwise of, double x) {
  using enum Pointwise::Function;
  if (of.function == identity) return x;
  if (of.function == clamp) return std::clamp<double>(x, -of.limit, of.limit);
  if (of.function == soft_cap) return of.limit * std::tanh(x / of.limit);
  return (of.function == silu ? x : 1) / (1 + std::exp(-x));
}

TEST_P(Pointwises, EachFunctionMatchesTheReferenceOnStridedHeadsAndInPlace) {
  for (int kind = 0; kind < 5; ++kind) {
    const Pointwise function{static_cast<Pointwise::Function>(kind), 1.3F};
    const Shape shape{7, 3, between(1, 40)};
    const PointwiseInputs inputs{random(shape.with(2, 2 * shape[2]), 2).slice(2, 1, shape[2]),
                                 random(shape)};
    const Tensor out = empty(shape), gradient = random(shape), d_input = empty(shape);
    Array x = inputs.input, factor = inputs.factor, d_out = gradient;
    pointwise_forward(context, function, inputs, out);
    pointwise_backward(context, function, inputs, gradient, {d_input, gradient});

    Array want(shape), want_d_input(shape), want_d_factor(shape);
    for (Index i = 0; i < shape.elements(); ++i) {
      const double slope =
          (plain_value(function, x(i) + 1e-7) - plain_value(function, x(i) - 1e-7)) / 2e-7;
      want(i) = plain_value(function, x(i)) * factor(i);
      want_d_input(i) = d_out(i) * slope * factor(i);
      want_d_factor(i) = d_out(i) * plain_value(function, x(i));
    }
    EXPECT_TRUE(close(out, want, tolerance(1))) << kind;
    EXPECT_TRUE(close(d_input, want_d_input, tolerance(1))) << kind;
    EXPECT_TRUE(close(gradient, want_d_factor, tolerance(1))) << kind;
  }
}

// A clamp or a cap that hid NaN would let a diverged run go on.
TEST_P(Pointwises, NaNStaysNaN) {
  const Tensor values = empty({1, 3});
  for (int kind = 0; kind < 5; ++kind) {
    fill(context, values, NAN);
    pointwise_forward(context, {static_cast<Pointwise::Function>(kind), 1}, {values}, values);
    EXPECT_TRUE(std::isnan(Array(values)(2))) << kind;
  }
}

TURNOUT_ON_EVERY_KERNEL(Pointwises);

}  // namespace

}  // namespace turnout::testing
