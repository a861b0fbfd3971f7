#include "ops/experts.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

#include "emulator/emulator.h"
#include "ops/elementwise.h"
#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

using Function = Activation::Function;

double value_of(Function function, double x) {
  if (function == Function::silu) return x / (1 + std::exp(-x));
  if (function == Function::gelu) return x * std::erfc(-x / std::numbers::sqrt2) / 2;
  if (function == Function::quick_gelu) return x / (1 + std::exp(-1.702 * x));
  if (function == Function::relu_squared) return x > 0 ? x * x : 0;
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

double slope_of(Function function, double x) {
  return (value_of(function, x + 1e-6) - value_of(function, x - 1e-6)) / 2e-6;
}

// A projection with its adapter merged into its weight, as PEFT computes it.
struct MergedProjection {
  Projection given;
  Array weight{given.weight.dense()}, d_weight{given.weight.shape()};

  template <class Visit>
  void for_each_product(const Visit& visit) const {
    for (Index e = 0; e < weight.size(0); ++e) {
      for (Index o = 0; o < weight.size(1); ++o) {
        for (Index i = 0; i < weight.size(2); ++i) {
          for (Index r = 0; r < given.lora_a.size(1); ++r) visit(e, o, r, i);
        }
      }
    }
  }

  explicit MergedProjection(const Projection& projection) : given(projection) {
    if (!given.lora_a) return;
    Array a = given.lora_a, b = given.lora_b;
    for_each_product([&](Index e, Index o, Index r, Index i) {
      weight(e, o, i) += given.lora_scale * b(e, o, r) * a(e, r, i);
    });
  }

  void expect_gradients(const Projection& got, double tolerance) {
    EXPECT_TRUE(close(got.weight.dense(), d_weight, tolerance));
    if (!given.lora_a) return;
    Array a = given.lora_a, b = given.lora_b;
    Array d_a(a.shape()), d_b(b.shape());
    for_each_product([&](Index e, Index o, Index r, Index i) {
      d_a(e, r, i) += given.lora_scale * b(e, o, r) * d_weight(e, o, i);
      d_b(e, o, r) += given.lora_scale * a(e, r, i) * d_weight(e, o, i);
    });
    EXPECT_TRUE(close(got.lora_a, d_a, tolerance));
    EXPECT_TRUE(close(got.lora_b, d_b, tolerance));
  }
};

// The layer and its gradients, one route at a time.
struct ExpertsReference {
  Activation activation;
  Array x, scales, d_out;
  MergedProjection first, second;
  Array first_bias, second_bias;
  Array out{x.shape()}, dx{x.shape()}, d_scales{scales.shape()};
  Array d_first_bias{first_bias.shape()}, d_second_bias{second_bias.shape()};

  void add_route(Index token, Index choice, Index e) {
    Array &gate_up = first.weight, &down = second.weight;
    const Index hidden = down.size(1), width = down.size(2);
    const double scale = scales(token, choice), limit = activation.limit;
    const auto project = [&](Index row) {
      double sum = first_bias(e, row);
      for (Index h = 0; h < hidden; ++h) sum += gate_up(e, row, h) * x(token, h);
      return sum;
    };
    const auto project_back = [&](Index row, double gradient) {
      d_first_bias(e, row) += gradient;
      for (Index h = 0; h < hidden; ++h) {
        first.d_weight(e, row, h) += gradient * x(token, h);
        dx(token, h) += gradient * gate_up(e, row, h);
      }
    };
    const auto add_output = [&](Index h, double value) {
      out(token, h) += scale * value;
      d_scales(token, choice) += d_out(token, h) * value;
    };
    for (Index h = 0; h < hidden; ++h) {
      add_output(h, second_bias(e, h));
      d_second_bias(e, h) += scale * d_out(token, h);
    }
    for (Index j = 0; j < width; ++j) {
      const Index gate_row = activation.is_interleaved ? 2 * j : j;
      const Index up_row = activation.is_interleaved ? 2 * j + 1 : width + j;
      const double gate = project(gate_row), up = activation.gated ? project(up_row) : 1;
      const double value = value_of(activation.function, std::min(gate, limit));
      const double factor = std::clamp(up, -limit, limit) + activation.up_offset;
      double d_activation = 0;
      for (Index h = 0; h < hidden; ++h) {
        add_output(h, down(e, h, j) * value * factor);
        d_activation += scale * down(e, h, j) * d_out(token, h);
        second.d_weight(e, h, j) += scale * d_out(token, h) * value * factor;
      }
      if (gate <= limit)
        project_back(gate_row, d_activation * factor * slope_of(activation.function, gate));
      if (activation.gated && std::abs(up) <= limit) project_back(up_row, d_activation * value);
    }
  }
};

struct LayerCase {
  Index tokens, hidden, width, experts, top_k;
  Activation activation{};
  Index rank = 0;
  bool transposed = false;
  enum Rows : std::uint8_t { kForEveryRoute, kForThoseThatArrive, kDense } rows = kForEveryRoute;
  bool has_biases = false;
};

class Experts : public KernelTest {
 protected:
  // Unless it is dense, the last expert is never chosen, and some routes are missing.
  void make(const LayerCase& c) {
    chosen = random_integers(c.tokens * c.top_k, -1, c.experts - 2).reshaped({c.tokens, c.top_k});
    if (c.rows == LayerCase::kDense) fill(context, chosen, 0);
    const auto matrices = [&](Index outs, Index in, DType type) {
      const float deviation = 1 / std::sqrt(static_cast<float>(in));
      return c.transposed ? random({c.experts, in, outs}, type, deviation).transposed()
                          : random({c.experts, outs, in}, type, deviation);
    };
    const auto projection = [&](Index outs, Index in, DType type) -> Projection {
      if (c.rank == 0) return {matrices(outs, in, type)};
      return {matrices(outs, in, type), matrices(c.rank, in, type), matrices(outs, c.rank, type),
              0.6F};
    };
    const Index missing =
        std::count(chosen.data<Index>(), chosen.data<Index>() + chosen.elements(), -1);
    const Index rows = chosen.elements() - (c.rows == LayerCase::kForThoseThatArrive ? missing : 0);
    const Index columns = c.activation.sides() * c.width;
    weights = {projection(columns, c.hidden, dtype()), projection(c.hidden, c.width, dtype())};
    gradients = {projection(columns, c.hidden, DType::f32),
                 projection(c.hidden, c.width, DType::f32)};
    if (c.has_biases) {
      weights.gate_up_bias = random({c.experts, columns}, DType::f32, 0.3F);
      weights.down_bias = random({c.experts, c.hidden}, DType::f32);
      gradients.gate_up_bias = empty({c.experts, columns}, DType::f32);
      gradients.down_bias = empty({c.experts, c.hidden}, DType::f32);
      // Rounding must not move a value across the limit, so some lie far past it and the rest far
      // inside.
      for (Index i = 0; i < c.experts * columns && c.activation.is_clamped(); i += 3)
        weights.gate_up_bias.data<float>()[i] = (i % 4 < 2 ? 2.0F : -2.0F) * c.activation.limit;
    }
    batch = {random({c.tokens, c.hidden}), random({c.tokens, c.top_k}, DType::f32),
             RoutePlan::allocate(arena, c.tokens, c.top_k, c.experts, rows), c.activation,
             empty({rows, columns})};
    batch.is_dense = c.rows == LayerCase::kDense;
    if (c.rank > 0) batch.low_rank = {empty({rows, c.rank}), empty({rows, c.rank})};
    d_out = random({c.tokens, c.hidden});
    out = empty({c.tokens, c.hidden});
    d_input = empty({c.tokens, c.hidden}, c.tokens % 2 == 0 ? dtype() : DType::f32);
    d_scales = empty({c.tokens, c.top_k}, DType::f32);
  }

  void run(Context& own, ExpertDeltas::Uses uses = {}) {
    const Arena::Scope scope(arena);
    const auto deltas = ExpertDeltas::allocate(arena, batch, d_out, uses);
    const bool all = uses.before_activation;
    plan_routes(own, batch.is_dense ? Tensor() : chosen, batch.plan);
    experts_forward(own, weights, batch, out);
    experts_backward_input(own, weights, batch, deltas, all ? d_input : Tensor(),
                           all ? d_scales : Tensor());
    experts_backward_weights(
        own, batch, deltas,
        {all ? gradients.gate_up : Projection(), uses.down ? gradients.down : Projection(),
         gradients.gate_up_bias, gradients.down_bias},
        Write::overwrite);
  }

  // Every output and gradient, in the layout that it has in memory.
  std::vector<Tensor> results() const {
    std::vector<Tensor> all{out, d_input, d_scales};
    for (const Projection& p : {gradients.gate_up, gradients.down}) {
      for (const Tensor& t : {p.weight.dense(), p.lora_a, p.lora_b}) {
        if (t) all.push_back(t.is_contiguous() ? t : t.transposed());
      }
    }
    if (gradients.down_bias) all.insert(all.end(), {gradients.gate_up_bias, gradients.down_bias});
    return all;
  }

  std::string take_bits() const {
    std::string bits;
    for (const Tensor& t : results()) {
      bits.append(t.data<char>(), t.bytes());
      std::memset(t.data(), 0xff, t.bytes());
    }
    return bits;
  }

  void check(const LayerCase& c) {
    SCOPED_TRACE(Shape({c.tokens, c.hidden, c.width}).to_string());
    make(c);
    run_on_any_threads(results(), [&](Context& own) { run(own); });
    ExpertsReference want{
        c.activation,
        batch.input,
        batch.route_weights,
        d_out,
        MergedProjection(weights.gate_up),
        MergedProjection(weights.down),
        c.has_biases ? Array(weights.gate_up_bias) : Array(Shape{c.experts, 2 * c.width}),
        c.has_biases ? Array(weights.down_bias) : Array(Shape{c.experts, c.hidden})};
    for (Index route = 0; route < chosen.elements(); ++route) {
      const Index expert = chosen.data<Index>()[route];
      if (expert >= 0) want.add_route(route / c.top_k, route % c.top_k, expert);
    }
    const double allowed = tolerance(c.rank == 0 ? 4 : 6);  // Each adapter rounds once more.
    EXPECT_TRUE(close(out, want.out, allowed));
    EXPECT_TRUE(close(d_input, want.dx, allowed));
    EXPECT_TRUE(close(d_scales, want.d_scales, allowed));
    want.first.expect_gradients(gradients.gate_up, allowed);
    want.second.expect_gradients(gradients.down, allowed);
    if (c.has_biases) {
      EXPECT_TRUE(close(gradients.gate_up_bias, want.d_first_bias, allowed));
      EXPECT_TRUE(close(gradients.down_bias, want.d_second_bias, allowed));
    }
    if (batch.is_dense) return;
    EXPECT_TRUE(
        close(gradients.down.weight.dense()[c.experts - 1], Array(Shape{c.hidden, c.width}), 0));
  }

  Tensor chosen, d_out, out, d_input, d_scales;
  ExpertWeights weights, gradients;
  ExpertBatch batch;
};

TEST_P(Experts, RandomLayersMatchTheReference) {
  for (int trial = 0; trial < 8; ++trial) {
    check({between(5, 40), between(4, 70), between(4, 70), between(2, 7), between(1, 3),
           Activation{static_cast<Function>(trial % 4), trial < 4}, 0, trial % 3 == 2});
  }
}

TEST_P(Experts, AdaptersActAsIfMerged) {
  for (int trial = 0; trial < 4; ++trial) {
    check({between(20, 40), between(4, 40), between(4, 40), between(2, 4), between(1, 3),
           Activation{Function::silu, trial < 3}, between(1, 9), trial % 2 == 1});
  }
}

TEST_P(Experts, BiasesAndClampsMatchTheReferenceSavedOrNot) {
  for (const LayerCase& each :
       {LayerCase{21, 24, 16, 4, 2, {Function::relu_squared, false}},
        {17, 13, 7, 3, 2, {Function::silu, true, 7}},
        {20, 24, 16, 3, 2, kClampedSwiGlu, 8, true},
        {5, 9, 531, 3, 2, kClampedSwiGlu, 0, false, LayerCase::kForThoseThatArrive}}) {
    LayerCase biased = each;
    biased.has_biases = true;
    check(biased);
    const std::string want = take_bits();
    batch.preactivations = empty(batch.preactivations.shape().with(0, 3));
    run(context);
    EXPECT_TRUE(take_bits() == want);
  }
}

TEST_P(Experts, EachAxisCrossesItsBlocks) {
  check({5, 12, 531, 3, 2});
  check({5, 531, 12, 3, 2});
  check({900, 6, 5, 2, 2});
  check({9, 6, 531, 2, 2, {Function::gelu, false}, 3});
}

TEST_P(Experts, AlignedLayersNeedNoPlainGemm) {
  if (is_on_gpu()) emulator::take_statistics();
  for (int trial = 0; trial < 4; ++trial) {
    check({20 + trial, 24, trial == 0 ? 264 : 16, 4, 5,
           Activation{static_cast<Function>(trial), trial != 1}, trial < 2 ? 0 : 8, trial == 3});
  }
  if (!is_on_gpu()) return;
  const std::set<std::string> ran = emulator::take_statistics().kernels;
  EXPECT_EQ(ran.contains("turnout::cuda::PlainGemm"), !GetParam().fast.grouped);
  EXPECT_EQ(ran.contains("turnout::cuda::DifferentiateRows<turnout::cuda::WholePackRows>"),
            dtype() == DType::bf16);
}

TEST_P(Experts, ADenseLayerIsNeitherGatheredNorGrouped) {
  if (is_on_gpu()) emulator::take_statistics();
  check({21, 24, 16, 1, 1, {}, 0, false, LayerCase::kDense});
  check({20, 24, 16, 1, 1, {}, 8, false, LayerCase::kDense});
  check({9, 13, 7, 1, 1, {}, 3, false, LayerCase::kDense});
  if (is_on_gpu()) {
    for (const std::string& name : emulator::take_statistics().kernels) {
      for (const char* part : {"CUTLASS", "PlanGroups", "GatherRows", "ScatterRows", "SumPicked"}) {
        EXPECT_EQ(name.find(part), std::string::npos) << name;
      }
    }
  }
  check({9, 16, 8, 1, 1, {}, 8, true, LayerCase::kDense});
}

TEST_P(Experts, APlanMayHaveRowsOnlyForTheRoutesThatArrive) {
  check({31, 24, 16, 3, 4, {}, 8, false, LayerCase::kForThoseThatArrive});
  check({30, 13, 7, 3, 2, {}, 0, false, LayerCase::kForThoseThatArrive});
  check({4, 8, 8, 1, 2, {}, 0, false, LayerCase::kForThoseThatArrive});
}

// With one expert a GPU multiplies the rows past it too.
TEST_P(Experts, WhatGoesNowhereReachesNoResult) {
  for (const Index experts : {1, 3}) {
    make({12, 16, 8, experts, 2, {}, 8});
    for (Index route = 0; route < 24; ++route) chosen.data<Index>()[route] = route % experts;
    fill(context, chosen[5], -1);
    run(context);
    const std::string want = take_bits();
    for (const Tensor& t : {batch.input, batch.route_weights, d_out}) fill(context, t[5], NAN);
    for (const Index saved_rows : {24, 23}) {
      batch.preactivations = empty({saved_rows, 16});
      run(context);
      for (const Tensor& t : results()) EXPECT_TRUE(close(t, t, 0));
      EXPECT_TRUE(take_bits() == want);
      if (!is_on_gpu()) continue;  // PyTorch's operator counts on these zeros.
      for (const Tensor& t : {batch.preactivations, batch.low_rank.gate_up, batch.low_rank.down}) {
        const Tensor tail = t.slice(0, 22, t.size(0) - 22);
        EXPECT_TRUE(close(tail, Array(tail.shape()), 0));
      }
    }
  }
}

TEST_P(Experts, AGpusWorkspaceIsTheDryRunsAndNeverGrowsWithFewerRows) {
  if (!is_on_gpu()) return;
  const auto peak = [&](Mode mode) {
    Context own = context.in_mode(mode);
    run(own);
    return own.workspace().peak_bytes();
  };
  Index larger = Index{1} << 40;
  for (const Index tokens : {40, 39, 1, 0}) {
    make({tokens, 16, 24, 3, 2, {}, 8});
    const Index planned = peak(Mode::dry_run);
    EXPECT_LE(planned, std::exchange(larger, planned));
    EXPECT_EQ(peak(Mode::real), planned);
    batch.input = random({tokens, 17}).slice(1, 1, 16);
    batch.preactivations = empty({tokens, 48});
    EXPECT_EQ(peak(Mode::real), planned);
  }
}

TEST_P(Experts, NoRoutesGiveZeros) {
  check({4, 8, 8, 1, 2});
  check({0, 8, 8, 3, 2, {}, 2});
}

TEST_P(Experts, RecomputedRowsHaveTheBitsOfSavedOnes) {
  for (const LayerCase& c :
       {LayerCase{30, 530, 9, 4, 2}, LayerCase{30, 9, 300, 4, 2, {}, 3},
        LayerCase{30, 20, 19, 4, 2, {Function::gelu, false}}, LayerCase{30, 24, 16, 4, 2, {}, 8},
        LayerCase{30, 24, 16, 1, 1, {}, 8, false, LayerCase::kDense}}) {
    make(c);
    run(context);
    const std::string want = take_bits();
    for (const Index saved_rows : {0, 1, 23}) {
      batch.preactivations = empty({saved_rows, c.activation.sides() * c.width});
      run(context);
      EXPECT_TRUE(take_bits() == want) << saved_rows;
    }
  }
}

TEST_P(Experts, EachGradientIsTheSameWithoutTheOthers) {
  make({30, 21, 19, 4, 2, {}, 3});
  run(context);
  const std::string want = take_bits();
  batch.preactivations = empty({17, 38});
  run(context, {.before_activation = false});
  run(context, {.down = false});
  EXPECT_TRUE(take_bits() == want);
}

TEST_P(Experts, ActivationsAreAccurateAtEveryScale) {
  if (is_on_gpu()) return;  // This tests the CPU's own approximations.
  for (int function = 0; function < 4; ++function) {
    const Activation activation{static_cast<Function>(function), false};
    for (float x : {-1e6F, -90.F, -9.F, -3.F, -0.7F, -1e-3F, 0.F, 1e-3F, 0.4F, 2.F, 90.F, 1e6F}) {
      float one = 1, value = 0, slope = 0, d_weight = 0;
      GetParam().simd->activate_backward(activation, &one,
                                         {false, 1, &x, &x, &value, &slope, &slope}, 1, &d_weight);
      const double want = value_of(activation.function, x);
      EXPECT_NEAR(value, want, 5e-7 * (std::abs(want) + std::min(1.F, std::abs(x)))) << x;
      if (std::abs(x) < 100) {
        EXPECT_NEAR(slope, slope_of(activation.function, x), 2e-6) << x;
      }
    }
  }
}

TEST_P(Experts, RoutesThatGoNowhereAreSortedLast) {
  const RoutePlan plan = RoutePlan::allocate(arena, 2, 2, 3);
  plan_routes(context, integers({3, 2, -1, 0}).reshaped({2, 2}), plan);
  const auto list = [](const Tensor& t) {
    return std::vector<Index>(t.data<Index>(), t.data<Index>() + t.elements());
  };
  EXPECT_EQ(list(plan.offsets), (std::vector<Index>{0, 1, 1, 2}));
  EXPECT_EQ(list(plan.row_route), (std::vector<Index>{3, 1, 0, 2}));
  EXPECT_EQ(list(plan.route_row), (std::vector<Index>{-1, 1, -1, 0}));
}

TEST_P(Experts, ManyRoutesAreSortedStably) {
  constexpr Index kTokens = 700, kTopK = 3, kExperts = 5;
  const Tensor routes = random_integers(kTokens * kTopK, -1, kExperts - 1);
  const RoutePlan plan = RoutePlan::allocate(arena, kTokens, kTopK, kExperts);
  run_on_any_threads(
      {plan.offsets, plan.row_token, plan.row_route, plan.route_row},
      [&](Context& own) { plan_routes(own, routes.reshaped({kTokens, kTopK}), plan); });
  for (Index expert = 0, row = 0; expert < kExperts; ++expert) {
    EXPECT_EQ(plan.offsets.data<Index>()[expert], row);
    for (Index route = 0; route < routes.elements(); ++route) {
      if (routes.data<Index>()[route] != expert) continue;
      ASSERT_EQ(plan.route_row.data<Index>()[route], row);
      ASSERT_EQ(plan.row_route.data<Index>()[row], route);
      ASSERT_EQ(plan.row_token.data<Index>()[row++], route / kTopK);
    }
  }
}

TEST_P(Experts, AGpuDropsAllRoutesIfTheyOverflowThePlan) {
  if (!is_on_gpu()) return;
  const RoutePlan plan = RoutePlan::allocate(arena, 2, 2, 3, 2);
  plan_routes(context, integers({2, 1, -1, 0}).reshaped({2, 2}), plan);
  EXPECT_TRUE(refuses([&] { context.backend().synchronize(); }, "pass the rows at group 2"));
  for (Index i = 0; i < 4; ++i) {
    EXPECT_EQ(plan.offsets.data<Index>()[i], 0);
    EXPECT_EQ(plan.route_row.data<Index>()[i], -1);
  }
}

TEST_P(Experts, AnExpertOutOfRangeIsRefused) {
  const RoutePlan plan = RoutePlan::allocate(arena, 2, 1, 3);
  const auto with = [&](Index first, Index second) {
    return [&, first, second] {
      plan_routes(context, integers({first, second}).reshaped({2, 1}), plan);
      context.backend().synchronize();
    };
  };
  EXPECT_TRUE(refuses(with(0, 4), is_on_gpu() ? "route to expert 4" : "token 1 to expert 4"));
  EXPECT_TRUE(refuses(with(-2, 0), is_on_gpu() ? "route to expert -2" : "token 0 to expert -2"));
}

TURNOUT_ON_EVERY_KERNEL(Experts);

}  // namespace
}  // namespace turnout::testing
