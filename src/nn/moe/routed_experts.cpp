#include "nn/moe/routed_experts.h"

#include "ops/elementwise.h"

namespace turnout {

const ExpertCopies::Layer* RoutedExperts::copies_in(const Pass& pass) const {
  const ExpertCopies* copies = pass.expert_group.copies;
  return copies != nullptr ? copies->used_in(pass, layer_) : nullptr;
}

void RoutedExperts::exchange_counts(const Pass& pass, const Routes& routes, State& state) const {
  state = {};
  if (is_on_host(pass)) state.to_host.emplace();
  ExpertSplit split{layer_, experts_, pass.parameters.experts_per_rank(layer_)};
  if (split.per_rank == 0) return;
  state.places = routes.chosen;
  if (const ExpertCopies::Layer* shared = copies_in(pass)) {
    split = shared->split;
    state.places = pass.expert_group.copies->places_of(pass, *shared, routes.chosen);
  }
  state.dispatcher.emplace(pass.context, pass.saved, pass.pinned, pass.expert_group, split,
                           state.places, pass.outgoing);
}

void RoutedExperts::dispatch(const Pass& pass, const Tensor& input, const Routes& routes,
                             State& state) const {
  const bool drops = stack_.has_dropout() && pass.purpose == Purpose::train;
  const Tensor indices = drops ? pass.batch.token_indices : Tensor();
  if (!state.dispatcher) {
    state.tokens = DispatchedTokens::local(input, routes, indices);
    if (state.to_host) state.tokens = state.to_host->send(pass, state.tokens);
    return;
  }
  const auto& admits = pass.expert_group.admits;
  if (admits && !admits(layer_, state.dispatcher->load())) state.dispatcher->cancel(pass.context);
  const auto send = [&](const Tensor& rows) {
    return state.dispatcher->send_to_experts(pass.context, pass.transient, pass.saved, rows,
                                             pass.outgoing);
  };
  const Index all_routes = routes.chosen.elements() * std::ssize(pass.expert_group.ranks);
  state.tokens = {send(input),
                  {send(state.places), send(routes.weights)},
                  state.dispatcher->load().routes,
                  ceil_div(all_routes * state.dispatcher->own_experts(), experts_)};
  if (drops) state.tokens.indices = send(indices.as_column()).flattened();
}

// A recomputed block has no forward action for its experts, so the backward one may permute.
void RoutedExperts::permute_once(const Pass& pass, State& state) const {
  if (state.stack.batch.input) return;
  if (state.dispatcher) {
    state.dispatcher->mask_remote_routes(pass.context, state.tokens.routes.chosen);
    if (state.to_host) state.tokens = state.to_host->send(pass, state.tokens);
  }
  if (state.to_host) state.to_host->wait();
  state.stack = stack_.permute(where_they_are(pass), state.tokens);
}

void RoutedExperts::forward(const Pass& pass, State& state) const {
  permute_once(pass, state);
  state.out = stack_.forward(where_they_are(pass), state.stack);
  if (state.to_host) state.out = HostDispatcher::bring_back(pass, state.out);
  if (state.dispatcher)
    state.out = state.dispatcher->send_back(pass.transient, state.out, pass.outgoing);
}

void RoutedExperts::combine(const Pass& pass, const State& state, const Tensor& out, Write write) {
  if (!state.dispatcher) return copy(pass.context, state.out, out, write);
  state.dispatcher->unpermute(pass.context, state.out, out, write);
}

void RoutedExperts::send_gradient(const Pass& pass, const Tensor& d_out, State& state) {
  if (state.dispatcher) {
    state.d_out = state.dispatcher->send_to_experts(pass.context, pass.transient, pass.transient,
                                                    d_out, pass.outgoing);
  } else {
    state.d_out = state.to_host ? state.to_host->send_gradient(pass, d_out) : d_out;
  }
}

void RoutedExperts::backward_input(const Pass& pass, State& state) const {
  permute_once(pass.without_saving(pass.residual), state);
  if (state.to_host) {
    if (state.dispatcher) state.d_out = state.to_host->send_gradient(pass, state.d_out);
    state.to_host->wait();
  }
  stack_.backward_input(where_they_are(pass), state.stack, state.d_out,
                        state.dispatcher ? pass.precision : DType::f32);
  if (!state.to_host) return;
  for (Tensor* gradient : {&state.stack.d_input, &state.stack.d_route_weights})
    *gradient = HostDispatcher::bring_back(pass, *gradient);
}

void RoutedExperts::return_gradients(const Pass& pass, State& state) {
  if (!state.dispatcher) return;
  state.d_input = state.dispatcher->send_back(pass.transient, state.stack.d_input, pass.outgoing);
  state.d_route_weights =
      state.dispatcher->send_back(pass.transient, state.stack.d_route_weights, pass.outgoing);
}

RoutedExperts::Gradients RoutedExperts::collect_gradients(const Pass& pass, const State& state) {
  if (!state.dispatcher) return {state.stack.d_input, state.stack.d_route_weights};
  const auto sum = [&](const Tensor& returned) {
    const Tensor out =
        pass.transient.allocate("dispatch.sum", DType::f32, {pass.batch.size(), returned.size(1)});
    state.dispatcher->unpermute(pass.context, returned, out, Write::overwrite);
    return out;
  };
  return {sum(state.d_input), sum(state.d_route_weights)};
}

void RoutedExperts::backward_weights(const Pass& pass, const State& state) const {
  stack_.backward_weights(where_they_are(pass), state.stack);
}

}  // namespace turnout
