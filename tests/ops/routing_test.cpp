#include "ops/routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "backend/cpu/moe/gate.h"
#include "backend/factory.h"
#include "ops/elementwise.h"
#include "ops/residual.h"
#include "support/kernel_test.h"

// tests/python/test_route.py compares every option with a dense reference. These cover each
// instruction set, and run under the sanitizers.

namespace turnout::testing {
namespace {

using Score = GateOptions::Score;

struct RouterReference {
  Array chosen, weights;
  double balance = 0, z = 0;

  RouterReference(Array& logits, const GateOptions& options)
      : chosen(Shape{logits.size(0), options.top_k}), weights(chosen.shape()) {
    const Index tokens = logits.size(0), experts = logits.size(1), top_k = options.top_k;
    const bool is_sigmoid = options.score == Score::sigmoid;
    std::vector<double> mean(experts), share(experts);
    std::vector<Index> order(experts);
    for (Index t = 0; t < tokens; ++t) {
      const auto score = [&](Index e) {
        return is_sigmoid ? 1 / (1 + std::exp(-logits(t, e))) : std::exp(logits(t, e));
      };
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, [&](Index a, Index b) { return logits(t, a) > logits(t, b); });
      double all = 0, best = 0, exponentials = 0;
      for (Index i = 0; i < experts; ++i) {
        all += score(order[i]);
        exponentials += std::exp(logits(t, i));
        if (i < top_k) best = all;
      }
      for (Index e = 0; e < experts; ++e) mean[e] += score(e) / all / double(tokens);
      for (Index i = 0; i < top_k; ++i) {
        chosen(t, i) = double(order[i]);
        weights(t, i) = score(order[i]) / (options.normalize ? best : is_sigmoid ? 1 : all);
        share[order[i]] += 1 / double(tokens * top_k);
      }
      z += std::log(exponentials) * std::log(exponentials) / double(tokens);
    }
    balance = double(experts) * std::inner_product(mean.begin(), mean.end(), share.begin(), 0.0);
  }
};

class Gates : public KernelTest {
 protected:
  void run(const GateOptions& options, const GateInputs& inputs) {
    routing = Routing::allocate(arena, options, inputs);
    report = {empty({2}, DType::f32), empty({inputs.logits.size(1)}, DType::i64),
              empty({1}, DType::i64)};
    gradients = {random(routing.weights.shape(), DType::f32), 3, 0.5};
    d_logits = empty(inputs.logits.shape(), DType::f32);
    run_on_any_threads({routing.chosen, routing.weights, report.losses, report.counts, d_logits},
                       [&](Context& own) {
                         route_forward(own, options, inputs, routing, report);
                         route_backward(own, options, inputs, routing, gradients, d_logits);
                       });
  }

  Routing routing;
  GateReport report;
  RoutingGradients gradients;
  Tensor d_logits;
};

TEST_P(Gates, WeightsAndLossesMatchTheReference) {
  int trial = 0;
  for (const Shape& shape : {Shape{131, 2, 1}, Shape{5, 37, 8}, Shape{9, 4, 4}, Shape{1, 16, 2}}) {
    for (const bool normalize : {false, true}) {
      const GateOptions options{.top_k = shape[2],
                                .score = trial++ % 3 == 2 ? Score::sigmoid : Score::softmax,
                                .normalize = normalize};
      const Tensor logits = random({shape[0], shape[1]}, DType::f32, 2);
      run(options, {logits, 1});
      Array x = logits;
      const Array d_weights = gradients.weights;
      const RouterReference want(x, options);
      EXPECT_TRUE(close(routing.chosen, want.chosen, 0));
      EXPECT_TRUE(close(routing.weights, want.weights, tolerance(0)));
      EXPECT_NEAR(report.losses.data<float>()[kBalanceLoss] / want.balance, 1, tolerance(0));
      EXPECT_NEAR(report.losses.data<float>()[kZLoss] / want.z, 1, tolerance(0));
      const auto loss = [&] {
        const RouterReference at(x, options);
        return inner_product(at.weights, d_weights) + 3 * at.balance + 0.5 * at.z;
      };
      EXPECT_TRUE(close(d_logits, numeric_gradient(x, loss), tolerance(0)));
    }
  }
}

TEST_P(Gates, TiesAndNaNGoToTheLowestExperts) {
  const Tensor logits = empty({1, 19}, DType::f32);
  for (const Score score : {Score::softmax, Score::sigmoid}) {
    for (const float value : {NAN, 0.0F}) {
      fill(context, logits, value);
      run({.top_k = 3, .score = score, .normalize = true}, {logits, 1});
      EXPECT_TRUE(close(routing.chosen, integers({0, 1, 2}), 0));
      EXPECT_EQ(std::isnan(*routing.weights.data<float>()), std::isnan(value));
    }
    EXPECT_FLOAT_EQ(report.losses.data<float>()[kBalanceLoss], 1);
  }
}

TEST_P(Gates, AnyOptionsOnAnyLogitsGiveDistinctExpertsWithinCapacity) {
  for (int trial = 0; trial < 60; ++trial) {
    const Index tokens = trial < 2 ? trial : between(2, 300), groups = between(1, 3);
    const Index size = between(2, 5), experts = groups * size, top_groups = between(1, groups);
    const GateOptions options{.top_k = between(2, top_groups * size),
                              .score = Score(between(0, 1)),
                              .force = GateOptions::Force(trial % 9 < 3 ? trial % 9 : 0),
                              .noise = GateOptions::Noise(between(0, 3)),
                              .groups = groups,
                              .top_groups = top_groups,
                              .group_best = between(1, size),
                              .capacity_factor = double(between(1, 12)) / 8,
                              .drop_policy = GateOptions::DropPolicy(trial % 5),
                              .normalize = between(0, 1) == 1,
                              .normalize_after_drop = between(0, 1) == 1,
                              .balance_loss = GateOptions::BalanceLoss(trial % 4),
                              .balances_plain_top_k = between(0, 1) == 1};
    const GateInputs inputs{random({tokens, experts}, DType::f32), between(1, 40),
                            random_integers(tokens, 0, 4), random({experts}, DType::f32),
                            random_integers(experts, 0, 9)};
    for (Index i = 0; i < inputs.logits.elements(); i += between(1, 30)) {
      inputs.logits.data<float>()[i] = i % 3 == 0 ? NAN : i % 3 == 1 ? INFINITY : -INFINITY;
    }
    run(options, inputs);

    std::vector<Index> loads(experts);
    Index real = 0;
    for (Index token = 0; token < tokens; ++token) {
      real += inputs.mask.data<Index>()[token] != 0;
      std::set<Index> seen;
      for (const Index expert : std::span(routing.chosen.row<Index>(token), options.top_k)) {
        if (expert == -1) continue;
        ASSERT_TRUE(seen.insert(expert).second && inputs.mask.data<Index>()[token] != 0);
        ++loads.at(expert);
      }
    }
    const Index capacity = cpu::capacity_of(options, real, experts);
    for (Index e = 0; e < experts; ++e) {
      EXPECT_EQ(loads[e], std::min(capacity, report.counts.data<Index>()[e]));
    }
    EXPECT_EQ(std::accumulate(loads.begin(), loads.end(), *report.dropped.data<Index>()),
              real * options.top_k);
  }
}

TEST_P(Gates, TheResidualMixMatchesFiniteDifferences) {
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

TURNOUT_ON_EVERY_KERNEL(Gates);

TEST(Capacity, EachSystemRoundsAsItDoesItself) {
  using enum GateOptions::Preset;
  const auto capacity = [](GateOptions::Preset preset, Index tokens, Index top_k, double factor) {
    return cpu::capacity_of({.top_k = top_k, .capacity_factor = factor, .preset = preset}, tokens,
                            4);
  };
  EXPECT_EQ(capacity(none, 50, 1, 1.2), 15);
  EXPECT_EQ(capacity(deepspeed, 50, 1, 1.2), 16);
  EXPECT_EQ(capacity(none, 100, 2, 1.1), 55);
  EXPECT_EQ(capacity(megatron, 100, 2, 1.1), 56);
  EXPECT_EQ(capacity(none, 360, 1, 0.7), 63);
  EXPECT_EQ(capacity(tutel, 360, 1, 0.7), 62);
  EXPECT_EQ(capacity(deepspeed, 9, 2, 1e300), 9);
}

TEST(RouterBias, MovesByItsRateHoweverLargeTheCounts) {
  Context context = cpu_context(1);
  std::vector<Index> counts{40'000'841, 40'000'840, 40'000'839};
  std::vector<float> bias{7, 7, 7};
  update_router_bias(context, {counts.data(), DType::i64, {3}}, 0.001F,
                     {bias.data(), DType::f32, {3}});
  EXPECT_EQ(bias, (std::vector{7 - 0.001F, 7.0F, 7 + 0.001F}));
}

}  // namespace
}  // namespace turnout::testing
