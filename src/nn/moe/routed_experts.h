#pragma once

#include <optional>
#include "nn/moe/expert_copies.h"
#include "nn/moe/expert_stack.h"
#include "nn/moe/host_dispatcher.h"
#include "nn/moe/token_dispatcher.h"

namespace turnout {

/// A layer's routed experts, wherever they are. Under expert parallelism its functions leave
/// messages in the pass, and the next function needs those to have arrived. If they are on the
/// host beside a GPU, tokens go on there from the rank that they have reached.
class RoutedExperts {
 public:
  struct State {
    std::optional<TokenDispatcher> dispatcher;  // Absent if all the experts are on this rank.
    Tensor places;  // Where it sends each route, as ExpertSplit numbers them.
    std::optional<HostDispatcher> to_host;
    DispatchedTokens tokens;
    ExpertStack::State stack;
    Tensor out, d_out, d_input, d_route_weights;  // Each is in flight between two of the steps.

    std::optional<Index> dispatched_routes() const {
      return dispatcher ? std::optional(tokens.rows) : std::nullopt;
    }
  };
  /// For this rank's own tokens, in f32: [tokens, hidden] and [tokens, top_k].
  struct Gradients {
    Tensor input, route_weights;
  };

  RoutedExperts(ExpertStack stack, Index layer, Index experts)
      : stack_(std::move(stack)), layer_(layer), experts_(experts) {}

  const ExpertStack& stack() const { return stack_; }

  /// Null unless the pass sends routes to copies of these experts.
  const ExpertCopies::Layer* copies_in(const Pass& pass) const;

  // These are declared in the order in which they run.
  void exchange_counts(const Pass& pass, const Routes& routes, State& state) const;
  void dispatch(const Pass& pass, const Tensor& input, const Routes& routes, State& state) const;
  void forward(const Pass& pass, State& state) const;
  static void combine(const Pass& pass, const State& state, const Tensor& out, Write write);
  static void send_gradient(const Pass& pass, const Tensor& d_out, State& state);
  void backward_input(const Pass& pass, State& state) const;
  static void return_gradients(const Pass& pass, State& state);
  static Gradients collect_gradients(const Pass& pass, const State& state);
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  bool is_on_host(const Pass& pass) const { return pass.host && stack_.is_routed(); }
  Pass where_they_are(const Pass& pass) const { return is_on_host(pass) ? pass.on_host() : pass; }
  void permute_once(const Pass& pass, State& state) const;

  ExpertStack stack_;
  Index layer_, experts_;
};

}  // namespace turnout
