#include <algorithm>

#include "backend/check/cases.h"
#include "backend/factory.h"
#include "ops/elementwise.h"
#include "ops/routing.h"
#include "ops/shared_expert_gate.h"

namespace turnout::check {
namespace {

// A router's inputs in the host's memory, chosen so that no decision is close. Back ends round
// scores differently, so a near-tie could go either way, and neither would be wrong.
class ClearCutRouting {
 public:
  ClearCutRouting(const Sizes& sizes, bool has_bias) : options_(sizes.router) {
    const Index tokens = sizes.tokens, experts = sizes.experts;
    inputs = {.logits = arena_.allocate("logits", DType::f32, {tokens, experts}),
              .sequence_length = sizes.is_real ? 4096 : 16,
              .mask = arena_.allocate("mask", DType::i64, {tokens}),
              .bias = has_bias ? arena_.allocate("bias", DType::f32, {experts}) : Tensor(),
              .previous_counts = arena_.allocate("previous_counts", DType::i64, {experts}),
              .rng = {.seed = 1, .step = 2, .layer = 3, .first_token = 5}};
    for (Index token = 0; token < tokens; ++token) {
      inputs.mask.data<Index>()[token] = token % 1024 == 7 ? 0 : 1;
    }
    std::ranges::copy(draw_integers(experts, 100), inputs.previous_counts.data<Index>());
    constexpr Index kMostDraws = 64;
    for (Index draw = 0; draw < kMostDraws; ++draw) {
      fill_normal(host_, inputs.logits, CounterRng(0, draw, "logits"), 1);
      // Half of the tokens favour one expert, so that any capacity is passed.
      for (Index token = 0; token < tokens; token += 2) *inputs.logits.row<float>(token) += 3;
      if (has_bias) fill_normal(host_, inputs.bias, CounterRng(0, draw, "bias"), 0.05F);
      if (sizes.is_real || is_clear_cut()) break;
    }
  }

  RoutingInputs inputs{};

 private:
  // The router's choices before and after dropping, with the logits moved by `nudge` in a random
  // direction.
  std::vector<Index> decisions(Index direction, float nudge) {
    const Arena::Scope scope(arena_);
    RoutingInputs nudged = inputs;
    nudged.logits = arena_.allocate("nudged", DType::f32, inputs.logits.shape());
    fill_normal(host_, nudged.logits, CounterRng(0, direction, "nudge"), nudge);
    copy(host_, inputs.logits, nudged.logits, Write::accumulate);
    const Routing routing = Routing::allocate(arena_, options_, nudged);
    route_forward(host_, options_, nudged, routing,
                  {arena_.allocate("losses", DType::f32, {kRouterLosses}),
                   arena_.allocate("counts", DType::i64, inputs.previous_counts.shape()),
                   arena_.allocate("dropped", DType::i64, {1})});
    std::vector<Index> all;
    for (const Tensor& routes : {routing.selected, routing.chosen}) {
      all.insert(all.end(), routes.data<Index>(), routes.data<Index>() + routes.elements());
    }
    return all;
  }

  // Each nudge is tried both ways, since one that widens a gap narrows it when reversed. Its size
  // is about 100 ulp.
  bool is_clear_cut() {
    constexpr float kNudge = 2e-5F;
    const std::vector<Index> unmoved = decisions(0, 0);
    return std::ranges::all_of(std::array<Index, 3>{1, 2, 3}, [&](Index direction) {
      return decisions(direction, kNudge) == unmoved && decisions(direction, -kNudge) == unmoved;
    });
  }

  const RoutingOptions& options_;
  Context host_ = cpu_context(1);
  Arena arena_;
};

struct RoutingCall {
  RoutingCall(Trial& trial, const Sizes& sizes, bool has_bias) {
    const ClearCutRouting host(sizes, has_bias);
    inputs = host.inputs;
    for (Tensor* tensor : {&inputs.logits, &inputs.mask, &inputs.bias, &inputs.previous_counts}) {
      if (*tensor) *tensor = trial.input(*tensor);
    }
    Arena shapes(host_memory(), Mode::dry_run);
    const Routing like = Routing::allocate(shapes, sizes.router, inputs);
    const Slack slack{0, sizes.experts};
    routing = {trial.output("chosen", DType::i64, like.chosen.shape()),
               trial.output("weights", DType::f32, like.weights.shape(), slack),
               trial.output("selected", DType::i64, like.selected.shape()),
               trial.output("aux_gradient", DType::f32, like.aux_gradient.shape())};
    report = {trial.output("losses", DType::f32, {kRouterLosses}, slack),
              trial.output("counts", DType::i64, {sizes.experts}),
              trial.output("dropped", DType::i64, {1})};
  }

  RoutingInputs inputs{};
  Routing routing;
  RoutingReport report;
};

void route_forward_case(Trial& trial, const Sizes& sizes, bool has_bias) {
  const RoutingCall call(trial, sizes, has_bias);
  trial.run([&] {
    route_forward(trial.context(), sizes.router, call.inputs, call.routing, call.report);
  });
}

// The losses are means over the tokens, so their gradients are scaled up to match the weights'.
void route_backward_case(Trial& trial, const Sizes& sizes) {
  const RoutingCall call(trial, sizes, false);
  const auto tokens = static_cast<float>(sizes.tokens);
  const RoutingGradients gradients{trial.input(DType::f32, call.routing.weights.shape()), tokens,
                                   tokens / 8};
  const Tensor d_logits =
      trial.output("d_logits", DType::f32, call.inputs.logits.shape(), {0, sizes.experts});
  route_forward(trial.context(), sizes.router, call.inputs, call.routing, call.report);
  trial.run([&] {
    route_backward(trial.context(), sizes.router, call.inputs, call.routing, gradients, d_logits);
  });
}

void jitter_case(Trial& trial, const Sizes& sizes, Write write) {
  const Shape shape{sizes.tokens, sizes.short_hidden};
  const Tensor input = trial.input(write == Write::overwrite ? sizes.precision : DType::f32, shape);
  const Tensor out = trial.output("out", DType::f32, shape, {}, write);
  trial.run(
      [&] { jitter(trial.context(), input, 0.5F, {.seed = 1, .first_token = 5}, out, write); });
}

void router_bias_case(Trial& trial, const Sizes& sizes) {
  const Tensor counts = trial.integers(draw_integers(sizes.experts, 100));
  const Tensor bias = trial.output("bias", DType::f32, {sizes.experts}, {}, Write::accumulate);
  trial.run([&] { update_router_bias(trial.context(), counts, 0.5F, bias); });
}

void mix_residual_case(Trial& trial, const Sizes& sizes, bool is_back) {
  const Shape logits{sizes.tokens, 2}, routed{sizes.tokens, sizes.router.top_k};
  const Shape shared{sizes.tokens, 1};
  const ResidualMix mix{trial.input(DType::f32, logits), trial.input(DType::f32, {2}),
                        trial.input(DType::f32, routed)};
  if (!is_back) {
    const MixedWeights out{trial.output("routed", DType::f32, routed),
                           trial.output("shared", DType::f32, shared)};
    return trial.run([&] { mix_residual_forward(trial.context(), mix, out); });
  }
  const MixedWeights d_out{trial.input(DType::f32, routed), trial.input(DType::f32, shared)};
  const ResidualMix gradients{
      trial.output("d_logits", DType::f32, logits),
      trial.output("d_bias", DType::f32, {2}, {0, sizes.tokens}, Write::accumulate),
      trial.output("d_route_weights", DType::f32, routed)};
  trial.run(
      [&] { mix_residual_backward(trial.context(), mix, d_out, gradients, Write::accumulate); });
}

void gate_shared_case(Trial& trial, const Sizes& sizes, bool is_back) {
  const Shape shape{sizes.tokens, 1};
  const Tensor values = trial.output("out", DType::f32, shape, {}, Write::accumulate);
  if (!is_back) return trial.run([&] { gate_shared_forward(trial.context(), values); });
  const Tensor shares = trial.input(DType::f32, shape, {0.1F, 0.5F});
  trial.run([&] { gate_shared_backward(trial.context(), shares, values); });
}

}  // namespace

void add_routing_cases(const KernelUse& use, Cases& cases) {
  cases.add("route_forward", route_forward_case, false);
  cases.add("route_forward.bias", route_forward_case, true);
  cases.add("mix_residual_forward", mix_residual_case, false);
  cases.add("gate_shared_forward", gate_shared_case, false);
  if (!use.trains) return;
  cases.add("route_backward", route_backward_case);
  cases.add("mix_residual_backward", mix_residual_case, true);
  cases.add("gate_shared_backward", gate_shared_case, true);
  cases.add_both_writes("jitter", jitter_case);
  cases.add("update_router_bias", router_bias_case);
}

}  // namespace turnout::check
