#include "ops/routing.h"

#include <algorithm>

#include "core/error.h"
#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {
namespace {

Shape aux_gradient_shape(const RoutingOptions& options, const RoutingInputs& inputs) {
  const bool by_sequence = options.balance_loss == RoutingOptions::BalanceLoss::sequence;
  const Index sequences = ceil_div(inputs.logits.size(0), inputs.sequence_length);
  return {by_sequence ? std::max<Index>(sequences, 1) : 1, inputs.logits.size(1)};
}

void check_rng(const RoutingRng& rng) {
  if (rng.seed_tensor) check_dense("seed", rng.seed_tensor, DType::i64, {1});
}

void check_routing(const RoutingOptions& options, const RoutingInputs& inputs,
                   const Routing& routing) {
  const Index tokens = inputs.logits.size(0), experts = inputs.logits.size(1);
  const Index top_k = options.top_k;
  require(top_k >= 1 && top_k <= experts, "top_k is {}; it must be from 1 to {}", top_k, experts);
  require(inputs.sequence_length >= 1, "sequence_length must be at least 1");
  check_rng(inputs.rng);
  check_dense("logits", inputs.logits, DType::f32, {tokens, experts});
  check_dense("chosen", routing.chosen, DType::i64, {tokens, top_k});
  check_dense("selected", routing.selected, DType::i64, {tokens, top_k});
  check_dense("aux_gradient", routing.aux_gradient, DType::f32,
              aux_gradient_shape(options, inputs));
}

}  // namespace

std::string RoutingRng::name_of(std::string_view purpose) const {
  return fmt::format("router {} {}", layer, purpose);
}

CounterRng RoutingRng::generator(std::string_view purpose) const {
  const auto* given = seed_tensor.data<std::uint64_t>();
  return {given != nullptr ? *given : seed, step, name_of(purpose)};
}

Routing Routing::allocate(Arena& arena, const RoutingOptions& options,
                          const RoutingInputs& inputs) {
  const Shape routes{inputs.logits.size(0), options.top_k};
  return {.chosen = arena.allocate("router.chosen", DType::i64, routes),
          .weights = arena.allocate("router.weights", DType::f32, routes),
          .selected = arena.allocate("router.selected", DType::i64, routes),
          .aux_gradient = arena.allocate("router.aux_gradient", DType::f32,
                                         aux_gradient_shape(options, inputs))};
}

void route_forward(Context& context, const RoutingOptions& options, const RoutingInputs& inputs,
                   const Routing& routing, const RoutingReport& report) {
  check_routing(options, inputs, routing);
  const Index tokens = inputs.logits.size(0), experts = inputs.logits.size(1);
  if (inputs.mask) check_dense("mask", inputs.mask, DType::i64, {tokens});
  if (inputs.bias) check_dense("bias", inputs.bias, DType::f32, {experts});
  if (options.balance_loss == RoutingOptions::BalanceLoss::batch) {
    check_dense("previous_counts", inputs.previous_counts, DType::i64, {experts});
  }
  check_dense("weights", routing.weights, DType::f32, routing.chosen.shape());
  check_dense("losses", report.losses, DType::f32, {kRouterLosses});
  check_dense("counts", report.counts, DType::i64, {experts});
  check_dense("dropped", report.dropped, DType::i64, {1});
  kernels_of(context).route_forward(context, options, inputs, routing, report);
}

void route_backward(Context& context, const RoutingOptions& options, const RoutingInputs& inputs,
                    const Routing& routing, const RoutingGradients& gradients,
                    const Tensor& d_logits) {
  check_routing(options, inputs, routing);
  check_dense("d_weights", gradients.weights, DType::f32, routing.chosen.shape());
  if (gradients.losses) check_dense("d_losses", gradients.losses, DType::f32, {kRouterLosses});
  check_dense("d_logits", d_logits, DType::f32, inputs.logits.shape());
  kernels_of(context).route_backward(context, options, inputs, routing, gradients, d_logits);
}

void jitter(Context& context, const Tensor& input, float spread, const RoutingRng& rng,
            const Tensor& out, Write write) {
  check_rows("input", input, {input.size(0), input.size(1)});
  check_rows("out", out, input.shape());
  check_rng(rng);
  kernels_of(context).jitter(context, input, spread, rng, out, write);
}

void update_router_bias(Context& context, const Tensor& counts, float rate, const Tensor& bias,
                        Index first) {
  const Index experts = counts.size(0);
  check_dense("bias", bias, DType::f32, {std::min(bias.size(0), experts - first)});
  check_dense("counts", counts, DType::i64, {experts});
  kernels_of(context).update_router_bias(context, counts, rate, bias, first);
}

}  // namespace turnout
