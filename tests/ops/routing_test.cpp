#include "ops/routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "backend/factory.h"
#include "ops/elementwise.h"
#include "ops/routing_capacity.h"
#include "ops/shared_expert_gate.h"
#include "support/kernel_test.h"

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

class Gates : public KernelTest {
 protected:
  void allocate(const RoutingOptions& options, const RoutingInputs& inputs) {
    routing = Routing::allocate(arena, options, inputs);
    report = {empty({2}, DType::f32), empty({inputs.logits.size(1)}, DType::i64),
              empty({1}, DType::i64)};
    gradients = {random(routing.weights.shape(), DType::f32), 3, 0.5};
    d_logits = empty(inputs.logits.shape(), DType::f32);
  }

  void run(const RoutingOptions& options, const RoutingInputs& inputs) {
    allocate(options, inputs);
    run_on_any_threads({routing.chosen, routing.weights, report.losses, report.counts, d_logits},
                       [&](Context& own) {
                         route_forward(own, options, inputs, routing, report);
                         route_backward(own, options, inputs, routing, gradients, d_logits);
                       });
  }

  Routing routing;
  RoutingReport report;
  RoutingGradients gradients;
  Tensor d_logits;
};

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

TEST_P(Gates, TheResidualBiasGradientAccumulatesOrIsLeftOut) {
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

TEST_P(Gates, TheSharedGateIsASigmoid) {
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

TEST_P(Gates, JitterDrawsOneNumberForEachElementOfTheStep) {
  const RoutingRng draws{.seed = 5, .step = 2, .layer = 1, .first_token = Index{1} << 33};
  const CounterRng generator = draws.generator("jitter");
  for (const Index hidden : {1, 37, 520}) {
    for (const Write write : {Write::overwrite, Write::accumulate}) {
      const Tensor input = random({7, hidden}), out = random({7, hidden});
      Array x = input, want = out;
      for (Index i = 0; i < input.elements(); ++i) {
        const double factor = 0.75 + 0.5 * generator.uniform(draws.first_token * hidden + i);
        want(i) = (write == Write::accumulate ? want(i) : 0) + x(i) * factor;
      }
      run_on_any_threads({out}, [&](Context& own) { jitter(own, input, 0.25, draws, out, write); });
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
  RoutingInputs inputs{.logits = random({9, 5}, DType::f32), .sequence_length = 9, .draws = {77}};
  run(options, inputs);
  inputs.draws = {.seed_tensor = integers({77})};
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

// Whether the two have NaN in the same places, and are close in the others. `least` stands in for
// the largest wanted magnitude if that is smaller, as where terms cancel.
::testing::AssertionResult agree(Array got, Array want, double least = 0) {
  for (const double value : want.values()) {
    if (std::isfinite(value)) least = std::max(least, std::abs(value));
  }
  for (Index i = 0; i < std::ssize(want.values()); ++i) {
    if (got(i) == want(i) || (std::isnan(got(i)) && std::isnan(want(i)))) continue;
    if (std::abs(got(i) - want(i)) <= 1e-5 * least) continue;
    return ::testing::AssertionFailure()
           << "element " << i << " is " << got(i) << ", not " << want(i);
  }
  return ::testing::AssertionSuccess();
}

class GpuGates : public Gates {
 protected:
  enum class Logits : std::uint8_t { normal, repeated_rows, tied, not_finite };

  GpuGates() { reversed_.workspace().poison(); }

  bool one_in(Index count) { return between(1, count) == 1; }

  RoutingOptions draw_options(Index groups, Index size, Logits kind) {
    using enum RoutingOptions::DropPolicy;
    const Index top_groups = between(1, groups);
    RoutingOptions options{
        .top_k = between(1, std::min<Index>(top_groups * size, one_in(8) ? 70 : 8)),
        .score = Score(between(0, 1)),
        .force = RoutingOptions::Force(one_in(6) ? between(1, 2) : 0),
        .noise = RoutingOptions::Noise(one_in(2) ? between(1, 3) : 0),
        .noise_scale = float(between(1, 20)),
        .groups = groups,
        .top_groups = top_groups,
        .group_best = between(1, std::min<Index>(size, 3)),
        .groups_score_logits = one_in(2),
        .capacity_factor = one_in(3) ? INFINITY : double(between(1, 15)) / 10,
        .min_capacity = one_in(3) ? between(1, 4) : 0,
        .preset = RoutingOptions::Preset(between(0, 3)),
        .drop_policy = RoutingOptions::DropPolicy(between(0, 4)),
        .normalize = one_in(2),
        .normalize_after_drop = one_in(2),
        .least_divisor = one_in(4) ? 0.37F : 1e-20F,
        .scale = one_in(2) ? 2.5F : 1,
        .balance_loss = RoutingOptions::BalanceLoss(between(0, 3)),
        .balances_plain_top_k = one_in(3)};
    if (options.top_k == 1 && options.noise == RoutingOptions::Noise::gumbel_second)
      options.noise = {};
    // Such rows give scores that differ by a rounding or a NaN's sign, which back ends need not
    // share.
    const bool ranks_scores = options.drop_policy == probs || options.drop_policy == priority;
    if (ranks_scores && kind >= Logits::tied) options.drop_policy = choice;
    return options;
  }

  Tensor draw_logits(Index tokens, Index experts, Logits kind) {
    const Tensor logits = random({tokens, experts}, DType::f32);
    auto* values = logits.data<float>();
    constexpr std::array kFew{0.0F, -0.0F, 0.7F, 1.9F, -2.3F};
    constexpr std::array kNotFinite{NAN, INFINITY, -INFINITY, -INFINITY};
    for (Index i = 0; i < logits.elements(); ++i) {
      if (kind == Logits::repeated_rows) values[i] = values[i % (3 * experts)];
      if (kind == Logits::tied) values[i] = kFew.at(between(0, 4));
      if (kind == Logits::not_finite && one_in(experts)) values[i] = kNotFinite.at(between(0, 3));
    }
    return logits;
  }

  void compare_with_the_cpu(const RoutingOptions& options, const RoutingInputs& inputs) {
    allocate(options, inputs);
    Context& gpu = one_in(2) ? context : reversed_;
    route_forward(gpu, options, inputs, routing, report);
    route_backward(gpu, options, inputs, routing, gradients, d_logits);
    gpu.backend().synchronize();
    // The emulator's memory is open to the host, so both back ends read the same inputs.
    Context cpu = cpu_context(1);
    Arena host;
    const Routing want = Routing::allocate(host, options, inputs);
    const auto like = [&](const Tensor& tensor) {
      return host.allocate("test", tensor.dtype(), tensor.shape());
    };
    const RoutingReport reported{like(report.losses), like(report.counts), like(report.dropped)};
    const Tensor d_want = like(d_logits);
    route_forward(cpu, options, inputs, want, reported);
    route_backward(cpu, options, inputs, want, gradients, d_want);
    ASSERT_TRUE(close(routing.selected, want.selected, 0));
    ASSERT_TRUE(close(routing.chosen, want.chosen, 0));
    EXPECT_TRUE(close(report.counts, reported.counts, 0));
    EXPECT_TRUE(close(report.dropped, reported.dropped, 0));
    EXPECT_TRUE(close(routing.aux_gradient, want.aux_gradient, 0));
    EXPECT_TRUE(agree(routing.weights, want.weights));
    for (const RouterLoss loss : {kBalanceLoss, kZLoss}) {
      EXPECT_TRUE(agree(report.losses.slice(0, loss, 1), reported.losses.slice(0, loss, 1)));
    }
    EXPECT_TRUE(agree(d_logits, d_want, 1));
  }

 private:
  Context reversed_ = emulated_context("order=early,protect=0,reversed=1");
};

TEST_P(GpuGates, AnyOptionsGiveWhatTheCpuGives) {
  for (int trial = 0; trial < 600 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    const Arena::Scope scope(arena);
    const Index tokens = trial < 8 ? trial / 4 : between(2, 20), groups = between(1, 4);
    const Index size = between(1, one_in(4) ? 40 : 6), experts = groups * size;
    const auto kind = Logits(trial % 4);
    const RoutingOptions options = draw_options(groups, size, kind);
    compare_with_the_cpu(options,
                         {.logits = draw_logits(tokens, experts, kind),
                          .sequence_length = between(1, 12),
                          .mask = one_in(2) ? random_integers(tokens, 0, between(0, 4)) : Tensor{},
                          .bias = one_in(3) ? random({experts}, DType::f32, 0.1F) : Tensor{},
                          .previous_counts = random_integers(experts, 0, between(0, 9)),
                          .draws = {7, trial, 3, between(0, Index{1} << 33)}});
  }
}

TEST_P(GpuGates, AWarpTakesSeveralTokensAndASequenceSeveralBlocks) {
  compare_with_the_cpu({.top_k = 1,
                        .capacity_factor = 1,
                        .drop_policy = RoutingOptions::DropPolicy::random,
                        .balance_loss = RoutingOptions::BalanceLoss::sequence},
                       {random({8300, 3}, DType::f32), 700, random_integers(8300, 0, 9),
                        random({3}, DType::f32, 0.1F)});
}

TEST_P(GpuGates, ExpertsMayOutnumberTheSharedCountersAndGroupsTheLanes) {
  compare_with_the_cpu({.top_k = 100,
                        .groups = 50,
                        .top_groups = 35,
                        .groups_score_logits = true,
                        .normalize = true,
                        .balance_loss = RoutingOptions::BalanceLoss::sequence},
                       {random({5, 1100}, DType::f32), 3});
}

TEST_P(GpuGates, TheWorkspaceDoesNotDependOnTheSequenceLength) {
  const RoutingOptions options{.top_k = 2, .balance_loss = RoutingOptions::BalanceLoss::sequence};
  const auto peak = [&](Index sequence_length) {
    Context dry = context.in_mode(Mode::dry_run);
    Arena shapes = dry.new_arena();
    const RoutingInputs inputs{shapes.allocate("test", DType::f32, {4096, 64}), sequence_length};
    route_forward(
        dry, options, inputs, Routing::allocate(shapes, options, inputs),
        {shapes.allocate("test", DType::f32, {kRouterLosses}),
         shapes.allocate("test", DType::i64, {64}), shapes.allocate("test", DType::i64, {1})});
    return dry.workspace().peak_bytes();
  };
  EXPECT_EQ(peak(1), peak(4096));
}

INSTANTIATE_TEST_SUITE_P(On, GpuGates, ::testing::Values(KernelCase{"gpu_f32", DType::f32}),
                         ::testing::PrintToStringParamName());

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
