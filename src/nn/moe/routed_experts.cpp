#include "nn/moe/routed_experts.h"

#include "ops/elementwise.h"

namespace turnout {

void RoutedExperts::announce(const Pass& pass, const Routes& routes, State& state) const {
  state = {};
  if (const Index per_rank = pass.parameters.experts_per_rank(layer_); per_rank > 0) {
    state.exchange.emplace(pass.context, pass.saved, pass.pinned, pass.expert_group,
                           ExpertSplit{layer_, experts_, per_rank}, routes.chosen, pass.outgoing);
  }
}

void RoutedExperts::dispatch(const Pass& pass, const Tensor& input, const Routes& routes,
                             State& state) const {
  if (!state.exchange) {
    state.arrivals = DispatchedTokens::local(input, routes);
    return;
  }
  const auto send = [&](const Tensor& rows) {
    return state.exchange->send_out(pass.context, pass.transient, pass.saved, rows, pass.outgoing);
  };
  const Index all_routes = routes.chosen.elements() * std::ssize(pass.expert_group.ranks);
  state.arrivals = {send(input),
                    {send(routes.chosen), send(routes.weights)},
                    state.exchange->load().routes,
                    ceil_div(all_routes * stack_.count(pass), experts_)};
}

// A recomputed block has no forward action for its experts, so this may fall to the backward one.
void RoutedExperts::sort_once(const Pass& pass, State& state) const {
  if (state.stack.batch.input) return;
  if (state.exchange) state.exchange->keep_own(pass.context, state.arrivals.routes.chosen);
  state.stack = stack_.sort(pass, state.arrivals);
}

void RoutedExperts::forward(const Pass& pass, State& state) const {
  sort_once(pass, state);
  state.out = stack_.forward(pass, state.stack);
  if (state.exchange)
    state.out = state.exchange->send_back(pass.transient, state.out, pass.outgoing);
}

void RoutedExperts::combine(const Pass& pass, const State& state) {
  if (!state.exchange) return copy(pass.context, state.out, pass.residual, Write::accumulate);
  state.exchange->add_up(pass.context, state.out, pass.residual, Write::accumulate);
}

void RoutedExperts::send_gradient(const Pass& pass, const Tensor& d_out, State& state) {
  state.d_out = state.exchange ? state.exchange->send_out(pass.context, pass.transient,
                                                          pass.transient, d_out, pass.outgoing)
                               : d_out;
}

void RoutedExperts::backward_input(const Pass& pass, State& state) const {
  sort_once(pass.without_saving(pass.residual), state);
  stack_.backward_input(pass, state.stack, state.d_out,
                        state.exchange ? pass.precision : DType::f32);
}

void RoutedExperts::return_gradients(const Pass& pass, State& state) {
  if (!state.exchange) return;
  state.d_input = state.exchange->send_back(pass.transient, state.stack.d_input, pass.outgoing);
  state.d_route_weights =
      state.exchange->send_back(pass.transient, state.stack.d_route_weights, pass.outgoing);
}

RoutedExperts::Gradients RoutedExperts::collect_gradients(const Pass& pass, const State& state) {
  if (!state.exchange) return {state.stack.d_input, state.stack.d_route_weights};
  const auto sum = [&](const Tensor& returned) {
    const Tensor out =
        pass.transient.allocate("dispatch.sum", DType::f32, {pass.batch.size(), returned.size(1)});
    state.exchange->add_up(pass.context, returned, out, Write::overwrite);
    return out;
  };
  return {sum(state.d_input), sum(state.d_route_weights)};
}

void RoutedExperts::backward_weights(const Pass& pass, const State& state) const {
  stack_.backward_weights(pass, state.stack);
}

}  // namespace turnout
