#include "nn/moe/router.h"

namespace turnout {

Router::Saved Router::forward(Context& context, Arena& saved, Purpose purpose, Map map,
                              const Tensor& input, const RoutingInputs& inputs,
                              const RoutingReport& report) const {
  RoutingOptions options = purpose == Purpose::train ? options_.training : options_.evaluation;
  // These would make a token's routes depend on which others were read with it.
  if (purpose == Purpose::generate) {
    options.capacity_factor = INFINITY;
    if (options.force == RoutingOptions::Force::balance)
      options.force = RoutingOptions::Force::none;
  }
  Saved result{inputs};
  Tensor seen = input;
  if (purpose == Purpose::train && options_.jitter > 0) {
    seen = saved.allocate("router.jittered", DType::f32, input.shape());
    jitter(context, input, options_.jitter, inputs.rng, seen);
  }
  result.inputs.logits =
      saved.allocate("router.logits", DType::f32, {input.size(0), report.counts.size(0)});
  map(seen, result.inputs.logits, Write::overwrite);
  result.routing = Routing::allocate(saved, options, result.inputs);
  route_forward(context, options, result.inputs, result.routing, report);
  return result;
}

void Router::backward_input(Context& context, Arena& deltas, Map map_back, const Saved& saved,
                            const RoutingGradients& gradients, const Tensor& d_input) const {
  const Tensor d_logits =
      deltas.allocate("router.d_logits", DType::f32, saved.inputs.logits.shape());
  route_backward(context, options_.training, saved.inputs, saved.routing, gradients, d_logits);
  if (options_.jitter == 0) return map_back(d_logits, d_input, Write::accumulate);
  const Arena::Scope scope(context.workspace());
  const Tensor d_jittered =
      context.workspace().allocate("router.d_jittered", DType::f32, d_input.shape());
  map_back(d_logits, d_jittered, Write::overwrite);
  jitter(context, d_jittered, options_.jitter, saved.inputs.rng, d_input, Write::accumulate);
}

}  // namespace turnout
