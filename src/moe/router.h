#pragma once

#include "kernels/routing.h"

namespace turnout {

struct RouterOptions {
  Index top_k = 1;
  bool normalize = false;
};

/// A linear map to expert scores, and the gate on them. `weight` is [experts, hidden]; logits and
/// their gradients stay f32 in every precision.
class Router {
 public:
  explicit Router(const RouterOptions& options) : options_(options) {}

  /// The result lives in `saved`. `losses` is indexed by RouterLoss.
  Routing forward(Context& context, Arena& saved, const Tensor& weight, const Tensor& input,
                  const Tensor& losses) const;

  /// Adds to `d_input`. Returns the logits' gradient, which lives in `deltas`.
  Tensor backward_input(Context& context, Arena& deltas, const Tensor& weight,
                        const Routing& routing, const RoutingGradients& gradients,
                        const Tensor& d_input) const;

 private:
  RouterOptions options_;
};

}  // namespace turnout
