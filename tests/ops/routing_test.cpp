#include "ops/routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "ops/elementwise.h"
#include "ops/routing_capacity.h"
#include "ops/routing_test.h"

// tests/python/test_route.py compares every option with a dense reference. These cover each
// instruction set, and run under the sanitizers.

namespace turnout::testing {
namespace {

using Score = RoutingOptions::Score;

struct RouterReference {
  Array chosen, weights;
  double balance = 0, z = 0;

  RouterReference(Array& logits, const RoutingOptions& options)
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

using Gates = RoutingTest;

TEST_P(Gates, WeightsAndLossesMatchTheReference) {
  int trial = 0;
  for (const Shape& shape : {Shape{131, 2, 1}, Shape{5, 37, 8}, Shape{9, 4, 4}, Shape{1, 16, 2}}) {
    for (const bool normalize : {false, true}) {
      const RoutingOptions options{.top_k = shape[2],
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
  for (int trial = 0; trial < (is_on_gpu() ? 20 : 60); ++trial) {
    const Index tokens = trial < 2 ? trial : between(2, is_on_gpu() ? 60 : 300),
                groups = between(1, 3);
    const Index size = between(2, 5), experts = groups * size, top_groups = between(1, groups);
    const RoutingOptions options{.top_k = between(2, top_groups * size),
                                 .score = Score(between(0, 1)),
                                 .force = RoutingOptions::Force(trial % 9 < 3 ? trial % 9 : 0),
                                 .noise = RoutingOptions::Noise(between(0, 3)),
                                 .groups = groups,
                                 .top_groups = top_groups,
                                 .group_best = between(1, size),
                                 .capacity_factor = double(between(1, 12)) / 8,
                                 .drop_policy = RoutingOptions::DropPolicy(trial % 5),
                                 .normalize = between(0, 1) == 1,
                                 .normalize_after_drop = between(0, 1) == 1,
                                 .balance_loss = RoutingOptions::BalanceLoss(trial % 4),
                                 .balances_plain_top_k = between(0, 1) == 1};
    const RoutingInputs inputs{random({tokens, experts}, DType::f32), between(1, 40),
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
    const Index capacity = capacity_of(options, real, experts);
    for (Index e = 0; e < experts; ++e) {
      EXPECT_EQ(loads[e], std::min(capacity, report.counts.data<Index>()[e]));
    }
    EXPECT_EQ(std::accumulate(loads.begin(), loads.end(), *report.dropped.data<Index>()),
              real * options.top_k);
  }
}

TEST_P(Gates, JitterDrawsOneNumberForEachElementOfTheStep) {
  const RoutingRng rng{.seed = 5, .step = 2, .layer = 1, .first_token = Index{1} << 33};
  const CounterRng generator = rng.generator("jitter");
  for (const Index hidden : {1, 37, 520}) {
    for (const Write write : {Write::overwrite, Write::accumulate}) {
      const Tensor input = random({7, hidden}), out = random({7, hidden});
      Array x = input, want = out;
      for (Index i = 0; i < input.elements(); ++i) {
        const double factor = 0.75 + 0.5 * generator.uniform(rng.first_token * hidden + i);
        want(i) = (write == Write::accumulate ? want(i) : 0) + x(i) * factor;
      }
      run_on_any_threads({out}, [&](Context& own) { jitter(own, input, 0.25, rng, out, write); });
      EXPECT_TRUE(close(out, want, tolerance(1)));
    }
  }
}

TEST_P(Gates, TheBiasMovesByItsRateHoweverLargeTheCounts) {
  std::vector<Index> counts(70, 40'000'840);
  ++counts[67];
  --counts[69];
  const Tensor bias = empty({3}, DType::f32);
  fill(context, bias, 7);
  update_router_bias(context, integers(counts), 0.001F, bias, 67);
  EXPECT_EQ(Array(bias).values(), (std::vector<double>{7 - 0.001F, 7, 7 + 0.001F}));
}

TEST_P(Gates, TheSeedAndTheLossesGradientsMayBeTensors) {
  const RoutingOptions options{.top_k = 2, .noise = RoutingOptions::Noise::gaussian};
  RoutingInputs inputs{.logits = random({9, 5}, DType::f32), .sequence_length = 9, .rng = {77}};
  run(options, inputs);
  inputs.rng = {.seed_tensor = integers({77})};
  const Tensor d_losses = empty({kRouterLosses}, DType::f32), again = empty({9, 5}, DType::f32);
  d_losses.data<float>()[kBalanceLoss] = gradients.balance_loss;
  d_losses.data<float>()[kZLoss] = gradients.z_loss;
  route_backward(context, options, inputs, routing,
                 {.weights = gradients.weights, .losses = d_losses}, again);
  EXPECT_TRUE(close(again, d_logits, 0));
}

TEST_P(Gates, ABadExpertOrCountIsRefused) {
  const RoutingOptions options{.top_k = 2, .balance_loss = RoutingOptions::BalanceLoss::batch};
  const RoutingInputs inputs{random({9, 3}, DType::f32), 9, {}, {}, integers({1, 2, 3})};
  run(options, inputs);
  for (const Tensor& ids : {routing.chosen, routing.selected}) {
    const Index before = std::exchange(ids.data<Index>()[5], 1'000'000'007);
    const auto backward = [&] {
      route_backward(context, options, inputs, routing, gradients, d_logits);
      context.backend().synchronize();
    };
    EXPECT_TRUE(refuses(backward, "1000000007"));
    ids.data<Index>()[5] = before;
  }
  inputs.previous_counts.data<Index>()[1] = -2;
  const auto forward = [&] {
    route_forward(context, options, inputs, routing, report);
    context.backend().synchronize();
  };
  EXPECT_TRUE(refuses(forward, "negative count"));
}

TURNOUT_ON_EVERY_KERNEL(Gates);

TEST(Capacity, EachSystemRoundsAsItDoesItself) {
  using enum RoutingOptions::Preset;
  const auto capacity = [](RoutingOptions::Preset preset, Index tokens, Index top_k,
                           double factor) {
    return capacity_of({.top_k = top_k, .capacity_factor = factor, .preset = preset}, tokens, 4);
  };
  EXPECT_EQ(capacity(none, 50, 1, 1.2), 15);
  EXPECT_EQ(capacity(deepspeed, 50, 1, 1.2), 16);
  EXPECT_EQ(capacity(none, 100, 2, 1.1), 55);
  EXPECT_EQ(capacity(megatron, 100, 2, 1.1), 56);
  EXPECT_EQ(capacity(none, 360, 1, 0.7), 63);
  EXPECT_EQ(capacity(tutel, 360, 1, 0.7), 62);
  EXPECT_EQ(capacity(deepspeed, 9, 2, 1e300), 9);
}

}  // namespace
}  // namespace turnout::testing
