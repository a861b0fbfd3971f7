#pragma once

#include <optional>

#include "nn/moe/expert_stack.h"

namespace turnout {

/// A layer's main experts, wherever they are. If some are on other ranks, its steps leave messages
/// in the pass, and the next step needs those to have arrived.
class RoutedExperts {
 public:
  struct State {
    std::optional<TokenDispatcher> exchange;  // Absent if all the experts are here.
    DispatchedTokens arrivals;
    ExpertStack::State stack;
    Tensor out, d_out, d_input, d_route_weights;  // Each as it is between two of the steps.
  };

  struct Gradients {
    Tensor input, route_weights;  // f32, for this rank's own tokens
  };

  RoutedExperts(ExpertStack stack, Index layer, Index experts)
      : stack_(std::move(stack)), layer_(layer), experts_(experts) {}

  // In the order in which they run.
  void announce(const Pass& pass, const Routes& routes, State& state) const;
  void dispatch(const Pass& pass, const Tensor& input, const Routes& routes, State& state) const;
  void forward(const Pass& pass, State& state) const;
  /// Adds to the stream.
  static void combine(const Pass& pass, const State& state);

  static void send_gradient(const Pass& pass, const Tensor& d_out, State& state);
  void backward_input(const Pass& pass, State& state) const;
  static void return_gradients(const Pass& pass, State& state);
  static Gradients collect_gradients(const Pass& pass, const State& state);
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  void sort_once(const Pass& pass, State& state) const;

  ExpertStack stack_;
  Index layer_, experts_;
};

}  // namespace turnout
