#include "ops/shared_expert_gate.h"

#include <cmath>

#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

using SharedExpertGate = KernelTest;

TEST_P(SharedExpertGate, TheResidualMixMatchesFiniteDifferences) {
  const auto floats = [&](const Shape& shape) { return random(shape, DType::f32); };
  const ResidualMix mix{floats({140, 2}), floats({2}), floats({140, 3})};
  const MixedWeights d_out{floats({140, 3}), floats({140, 1})};
  const MixedWeights out{floats({140, 3}), floats({140, 1})};
  const ResidualMix d{floats({140, 2}), floats({2}), floats({140, 3})};
  run_on_any_threads({out.routed, out.shared, d.logits, d.bias, d.route_weights},
                     [&](Context& own) {
                       mix_residual_forward(own, mix, out);
                       mix_residual_backward(own, mix, d_out, d, Write::overwrite);
                     });
  Array logits = mix.logits, bias = mix.bias, weights = mix.route_weights;
  Array routed(weights.shape()), shared(Shape{140, 1});
  const Array d_routed = d_out.routed, d_shared = d_out.shared;
  const auto loss = [&] {
    for (Index t = 0; t < 140; ++t) {
      const double first = std::exp(logits(t, 0) + bias(0)),
                   second = std::exp(logits(t, 1) + bias(1));
      for (Index i = 0; i < 3; ++i) routed(t, i) = weights(t, i) * first / (first + second);
      shared(t, 0) = second / (first + second);
    }
    return inner_product(routed, d_routed) + inner_product(shared, d_shared);
  };
  loss();
  EXPECT_TRUE(close(out.routed, routed, tolerance(0)));
  EXPECT_TRUE(close(out.shared, shared, tolerance(0)));
  EXPECT_TRUE(close(d.logits, numeric_gradient(logits, loss), tolerance(0)));
  EXPECT_TRUE(close(d.bias, numeric_gradient(bias, loss), tolerance(0)));
  EXPECT_TRUE(close(d.route_weights, numeric_gradient(weights, loss), tolerance(0)));
}

TEST_P(SharedExpertGate, TheResidualBiasGradientAccumulatesOrIsLeftOut) {
  const auto floats = [&](const Shape& shape) { return random(shape, DType::f32); };
  const ResidualMix mix{floats({600, 2}), floats({2}), floats({600, 1})};
  const MixedWeights d_out{floats({600, 1}), floats({600, 1})};
  const ResidualMix d{floats({600, 2}), floats({2}), floats({600, 1})};
  Array want = d.bias;
  mix_residual_backward(context, mix, d_out, d, Write::accumulate);
  Array terms = d.logits;
  for (Index t = 0; t < 600; ++t) {
    for (const Index i : {0, 1}) want(i) += terms(t, i);
  }
  EXPECT_TRUE(close(d.bias, want, tolerance(0)));
  mix_residual_backward(context, mix, d_out, {d.logits, {}, d_out.routed}, Write::overwrite);
  EXPECT_TRUE(close(d_out.routed, d.route_weights, 0));
}

TEST_P(SharedExpertGate, TheSharedGateIsASigmoid) {
  const Tensor shares = random({300, 1}, DType::f32, 3), gradient = random({300, 1}, DType::f32);
  Array want = shares, d_want = gradient;
  for (Index t = 0; t < 300; ++t) {
    want(t) = 1 / (1 + std::exp(-want(t)));
    d_want(t) *= want(t) * (1 - want(t));
  }
  run_on_any_threads({shares, gradient}, [&](Context& own) {
    gate_shared_forward(own, shares);
    gate_shared_backward(own, shares, gradient);
  });
  EXPECT_TRUE(close(shares, want, tolerance(0)));
  EXPECT_TRUE(close(gradient, d_want, tolerance(0)));
}

TURNOUT_ON_EVERY_KERNEL(SharedExpertGate);

}  // namespace
}  // namespace turnout::testing
