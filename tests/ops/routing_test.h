#pragma once

#include "ops/routing.h"
#include "support/kernel_test.h"

namespace turnout::testing {

/// Holds the outputs of one call of the router, forward and backward.
class RoutingTest : public KernelTest {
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

}  // namespace turnout::testing
