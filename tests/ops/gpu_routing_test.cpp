// The GPU's router beside the CPU's, under random options and awkward logits.

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/factory.h"
#include "ops/routing_test.h"

namespace turnout::testing {
namespace {

using Score = RoutingOptions::Score;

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

class GpuRouter : public RoutingTest {
 protected:
  enum class Logits : std::uint8_t { normal, repeated_rows, tied, not_finite };

  GpuRouter() { reversed_.workspace().poison(); }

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

TEST_P(GpuRouter, AnyOptionsGiveWhatTheCpuGives) {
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
                          .rng = {7, trial, 3, between(0, Index{1} << 33)}});
  }
}

TEST_P(GpuRouter, AWarpTakesSeveralTokensAndASequenceSeveralBlocks) {
  compare_with_the_cpu({.top_k = 1,
                        .capacity_factor = 1,
                        .drop_policy = RoutingOptions::DropPolicy::random,
                        .balance_loss = RoutingOptions::BalanceLoss::sequence},
                       {random({8300, 3}, DType::f32), 700, random_integers(8300, 0, 9),
                        random({3}, DType::f32, 0.1F)});
}

TEST_P(GpuRouter, ExpertsMayOutnumberTheSharedCountersAndGroupsTheLanes) {
  compare_with_the_cpu({.top_k = 100,
                        .groups = 50,
                        .top_groups = 35,
                        .groups_score_logits = true,
                        .normalize = true,
                        .balance_loss = RoutingOptions::BalanceLoss::sequence},
                       {random({5, 1100}, DType::f32), 3});
}

TEST_P(GpuRouter, TheWorkspaceDoesNotDependOnTheSequenceLength) {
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

INSTANTIATE_TEST_SUITE_P(On, GpuRouter, ::testing::Values(KernelCase{"gpu_f32", DType::f32}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace turnout::testing
