#include "nn/moe/router.h"

#include "nn/sequence_split.h"
#include "ops/elementwise.h"

namespace turnout {
namespace {

// Jitter is drawn for each token of the input.
RoutingRng rng_of_input(const Router::Saved& saved) {
  RoutingRng rng = saved.inputs.rng;
  if (saved.split != nullptr) rng.first_token += saved.split->own().first;
  return rng;
}

// Room in the workspace for every rank's rows.
Tensor room_for_whole(Context& context, const SequenceSplit& split, const Tensor& own) {
  return context.workspace().allocate("router.whole", DType::f32,
                                      own.shape().with(0, split.tokens()));
}

void route_whole(Context& context, Arena& saved, const RoutingOptions& options,
                 const RoutingReport& report, Router::Saved& result) {
  const SequenceSplit& split = *result.split;
  const Arena::Scope scope(context.workspace());
  RoutingInputs inputs = result.inputs;
  inputs.logits = room_for_whole(context, split, inputs.logits);
  split.all_gather(context, "all-gather of a router's logits", result.inputs.logits, inputs.logits);
  const Routing& whole = result.whole = Routing::allocate(saved, options, inputs);
  route_forward(context, options, inputs, whole, report);
  result.routing = {split.own_rows(whole.chosen), split.own_rows(whole.weights),
                    split.own_rows(whole.selected), whole.aux_gradient};
}

// A token's gradient needs no other token's logits, so zeros stand in for the other ranks'.
void route_whole_backward(Context& context, const RoutingOptions& options,
                          const Router::Saved& saved, const RoutingGradients& own_gradients,
                          const Tensor& d_logits) {
  const SequenceSplit& split = *saved.split;
  const Arena::Scope scope(context.workspace());
  const auto among_zeros = [&](const Tensor& own) {
    const Tensor whole = room_for_whole(context, split, own);
    fill(context, whole, 0);
    copy(context, own, split.own_rows(whole));
    return whole;
  };
  RoutingInputs inputs = saved.inputs;
  inputs.logits = among_zeros(inputs.logits);
  RoutingGradients gradients = own_gradients;
  gradients.weights = among_zeros(gradients.weights);
  const Tensor d_whole = room_for_whole(context, split, d_logits);
  route_backward(context, options, inputs, saved.whole, gradients, d_whole);
  copy(context, split.own_rows(d_whole), d_logits);
}

}  // namespace

Router::Saved Router::forward(Context& context, Arena& saved, Purpose purpose, Map map,
                              const Tensor& input, const RoutingInputs& inputs,
                              const RoutingReport& report, const SequenceSplit* split) const {
  RoutingOptions options = purpose == Purpose::train ? options_.training : options_.evaluation;
  // These would make a token's routes depend on which others were read with it.
  if (purpose == Purpose::generate) {
    options.capacity_factor = INFINITY;
    if (options.force == RoutingOptions::Force::balance)
      options.force = RoutingOptions::Force::none;
  }
  Saved result{.inputs = inputs, .split = split};
  Tensor seen = input;
  if (purpose == Purpose::train && options_.jitter > 0) {
    seen = saved.allocate("router.jittered", DType::f32, input.shape());
    jitter(context, input, options_.jitter, rng_of_input(result), seen);
  }
  result.inputs.logits =
      saved.allocate("router.logits", DType::f32, {input.size(0), report.counts.size(0)});
  map(seen, result.inputs.logits, Write::overwrite);
  if (split != nullptr) {
    route_whole(context, saved, options, report, result);
  } else {
    result.routing = Routing::allocate(saved, options, result.inputs);
    route_forward(context, options, result.inputs, result.routing, report);
  }
  return result;
}

void Router::backward_input(Context& context, Arena& deltas, Map map_back, const Saved& saved,
                            const RoutingGradients& gradients, const Tensor& d_input) const {
  const Tensor d_logits =
      deltas.allocate("router.d_logits", DType::f32, saved.inputs.logits.shape());
  if (saved.split != nullptr) {
    route_whole_backward(context, options_.training, saved, gradients, d_logits);
  } else {
    route_backward(context, options_.training, saved.inputs, saved.routing, gradients, d_logits);
  }
  if (options_.jitter == 0) return map_back(d_logits, d_input, Write::accumulate);
  const Arena::Scope scope(context.workspace());
  const Tensor d_jittered =
      context.workspace().allocate("router.d_jittered", DType::f32, d_input.shape());
  map_back(d_logits, d_jittered, Write::overwrite);
  jitter(context, d_jittered, options_.jitter, rng_of_input(saved), d_input, Write::accumulate);
}

}  // namespace turnout
