#include "kernels/routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/elementwise.h"
#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

struct RouterReference {
  Array chosen, weights;
  double balance = 0, z = 0;

  RouterReference(Array& logits, Index top_k, bool normalize)
      : chosen(Shape{logits.size(0), top_k}), weights(chosen.shape()) {
    const Index tokens = logits.size(0), experts = logits.size(1);
    std::vector<double> mean(experts), share(experts);
    std::vector<Index> order(experts);
    for (Index t = 0; t < tokens; ++t) {
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, [&](Index a, Index b) { return logits(t, a) > logits(t, b); });
      double all = 0, best = 0;
      for (Index i = 0; i < experts; ++i) {
        all += std::exp(logits(t, order[i]));
        if (i < top_k) best = all;
      }
      for (Index e = 0; e < experts; ++e) mean[e] += std::exp(logits(t, e)) / all / double(tokens);
      for (Index i = 0; i < top_k; ++i) {
        chosen(t, i) = double(order[i]);
        weights(t, i) = std::exp(logits(t, order[i])) / (normalize ? best : all);
        share[order[i]] += 1 / double(tokens * top_k);
      }
      z += std::log(all) * std::log(all) / double(tokens);
    }
    balance = double(experts) * std::inner_product(mean.begin(), mean.end(), share.begin(), 0.0);
  }
};

using Router = KernelTest;

TEST_P(Router, GateAndLossesMatchTheReference) {
  for (const Shape& shape : {Shape{131, 2, 1}, Shape{5, 37, 8}, Shape{9, 4, 4}, Shape{1, 16, 2}}) {
    for (const bool normalize : {false, true}) {
      const Tensor logits = random({shape[0], shape[1]}, DType::f32, 2);
      const Routing routing = Routing::allocate(arena, shape[0], shape[1], shape[2]);
      const RoutingGradients gradients{random(routing.weights.shape(), DType::f32), 3, 0.5};
      const Tensor losses = empty({2}, DType::f32);
      const Tensor d_logits = empty(logits.shape(), DType::f32);
      run_on_any_threads({routing.chosen, routing.weights, losses, d_logits}, [&](Context& own) {
        route_forward(own, logits, normalize, routing, losses);
        route_backward(own, routing, normalize, gradients, d_logits);
      });

      Array x = logits;
      const Array d_weights = gradients.weights;
      const RouterReference want(x, shape[2], normalize);
      EXPECT_TRUE(close(routing.chosen, want.chosen, 0));
      EXPECT_TRUE(close(routing.weights, want.weights, tolerance(0)));
      EXPECT_NEAR(losses.data<float>()[kBalanceLoss] / want.balance, 1, tolerance(0));
      EXPECT_NEAR(losses.data<float>()[kZLoss] / want.z, 1, tolerance(0));
      const auto loss = [&] {
        const RouterReference at(x, shape[2], normalize);
        return inner_product(at.weights, d_weights) + 3 * at.balance + 0.5 * at.z;
      };
      EXPECT_TRUE(close(d_logits, numeric_gradient(x, loss), tolerance(0)));
    }
  }
}

TEST_P(Router, TiesAndNaNGoToTheLowestExperts) {
  const Tensor logits = empty({1, 19}, DType::f32);
  const Routing routing = Routing::allocate(arena, 1, 19, 3);
  const Tensor losses = empty({2}, DType::f32);
  for (const float score : {NAN, 0.0F}) {
    fill(context, logits, score);
    route_forward(context, logits, true, routing, losses);
    EXPECT_TRUE(close(routing.chosen, integers({0, 1, 2}), 0));
    EXPECT_EQ(std::isnan(losses.data<float>()[kBalanceLoss]), std::isnan(score));
  }
  EXPECT_FLOAT_EQ(losses.data<float>()[kBalanceLoss], 1);
}

TURNOUT_ON_EVERY_KERNEL(Router);

}  // namespace
}  // namespace turnout::testing
