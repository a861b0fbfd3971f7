#include "kernels/experts.h"

#include <cmath>

#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

// The layer and its gradients, one route at a time.
struct ExpertsReference {
  Array x, scales, gate_up, down, d_out;
  Array out{x.shape()}, dx{x.shape()}, d_scales{scales.shape()};
  Array d_gate_up{gate_up.shape()}, d_down{down.shape()};

  void add_route(Index token, Index choice, Index e) {
    const Index hidden = down.size(1), width = down.size(2);
    const double scale = scales(token, choice);
    for (Index j = 0; j < width; ++j) {
      double gate = 0, up = 0, d_activation = 0;
      for (Index h = 0; h < hidden; ++h) {
        gate += gate_up(e, j, h) * x(token, h);
        up += gate_up(e, width + j, h) * x(token, h);
        d_activation += scale * down(e, h, j) * d_out(token, h);
      }
      const double sigmoid = 1 / (1 + std::exp(-gate));
      const double activation = gate * sigmoid * up;
      const double d_gate = d_activation * up * sigmoid * (1 + gate * (1 - sigmoid));
      const double d_up = d_activation * gate * sigmoid;
      for (Index h = 0; h < hidden; ++h) {
        out(token, h) += scale * down(e, h, j) * activation;
        d_scales(token, choice) += d_out(token, h) * down(e, h, j) * activation;
        d_down(e, h, j) += scale * d_out(token, h) * activation;
        d_gate_up(e, j, h) += d_gate * x(token, h);
        d_gate_up(e, width + j, h) += d_up * x(token, h);
        dx(token, h) += d_gate * gate_up(e, j, h) + d_up * gate_up(e, width + j, h);
      }
    }
  }
};

class Experts : public KernelTest {
 protected:
  // The last expert is never chosen, and some routes are missing.
  void check(Index tokens, Index hidden, Index width, Index experts, Index top_k) {
    SCOPED_TRACE(Shape({tokens, hidden, width}).to_string());
    const Tensor chosen =
        random_integers(tokens * top_k, -1, experts - 2).reshaped({tokens, top_k});
    const float deviation = 1 / std::sqrt(static_cast<float>(hidden));
    const ExpertWeights weights{random({experts, 2 * width, hidden}, deviation),
                                random({experts, hidden, width})};
    const ExpertBatch batch{random({tokens, hidden}), random({tokens, top_k}, DType::f32),
                            RoutePlan::allocate(arena, tokens, top_k, experts),
                            empty({tokens * top_k, 2 * width})};
    const auto deltas = ExpertDeltas::allocate(arena, batch, random({tokens, hidden}));
    const Tensor out = empty({tokens, hidden});
    const Tensor d_input = empty({tokens, hidden});
    const Tensor d_scales = empty({tokens, top_k}, DType::f32);
    const ExpertWeights gradients{empty(weights.gate_up.shape(), DType::f32),
                                  empty(weights.down.shape(), DType::f32)};
    run_on_any_threads({out, d_input, d_scales, gradients.gate_up, gradients.down},
                       [&](Context& own) {
                         plan_routes(own, chosen, batch.plan);
                         experts_forward(own, weights, batch, out);
                         experts_backward_input(own, weights, batch, deltas, d_input, d_scales);
                         experts_backward_weights(own, batch, deltas, gradients, Write::overwrite);
                       });

    ExpertsReference want{batch.input, batch.route_weights, weights.gate_up, weights.down,
                          deltas.d_out};
    for (Index route = 0; route < tokens * top_k; ++route) {
      const Index expert = chosen.data<Index>()[route];
      if (expert >= 0) want.add_route(route / top_k, route % top_k, expert);
    }
    EXPECT_TRUE(close(out, want.out, tolerance(4)));
    EXPECT_TRUE(close(d_input, want.dx, tolerance(4)));
    EXPECT_TRUE(close(d_scales, want.d_scales, tolerance(4)));
    EXPECT_TRUE(close(gradients.gate_up, want.d_gate_up, tolerance(4)));
    EXPECT_TRUE(close(gradients.down, want.d_down, tolerance(4)));
    EXPECT_TRUE(close(gradients.down[experts - 1], Array(Shape{hidden, width}), 0));
  }
};

TEST_P(Experts, RandomLayersMatchTheReference) {
  for (int trial = 0; trial < 6; ++trial) {
    check(between(5, 40), between(4, 70), between(4, 70), between(2, 7), between(1, 3));
  }
}

TEST_P(Experts, EachAxisCrossesItsBlocks) {
  check(5, 12, 531, 3, 2);
  check(5, 531, 12, 3, 2);
  check(900, 6, 5, 2, 2);
}

TEST_P(Experts, NoRoutesGiveZeros) {
  check(4, 8, 8, 1, 2);
  check(0, 8, 8, 3, 2);
}

TEST_P(Experts, AnExpertOutOfRangeIsRefused) {
  const RoutePlan plan = RoutePlan::allocate(arena, 2, 1, 3);
  EXPECT_TRUE(refuses([&] { plan_routes(context, integers({0, 3}).reshaped({2, 1}), plan); },
                      "token 1 to expert 3"));
  EXPECT_TRUE(refuses([&] { plan_routes(context, integers({-2, 0}).reshaped({2, 1}), plan); },
                      "token 0 to expert -2"));
}

TURNOUT_ON_EVERY_KERNEL(Experts);

}  // namespace
}  // namespace turnout::testing
