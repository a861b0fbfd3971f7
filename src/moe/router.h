#pragma once

#include "kernels/routing.h"
#include "moe/router_options.h"

namespace turnout {

enum class Purpose : std::uint8_t { train, score, generate };

/// A linear map to expert logits, and the gate on them. `weight` is [experts, hidden]; logits and
/// their gradients stay f32 in every precision.
class Router {
 public:
  struct Saved {
    Tensor input;  // As the map saw it, so after any jitter.
    GateInputs gate{};
    Routing routing{};
  };

  explicit Router(const RouterOptions& options) : options_(options) {}

  /// `gate` has all but the logits. The result lives in `saved`.
  Saved forward(Context& context, Arena& saved, Purpose purpose, const Tensor& weight,
                const Tensor& input, const GateInputs& gate, const GateReport& report) const;

  /// After a forward pass in training. Adds to `d_input`, and returns the logits' gradient, which
  /// lives in `deltas`.
  Tensor backward_input(Context& context, Arena& deltas, const Tensor& weight, const Saved& saved,
                        const RoutingGradients& gradients, const Tensor& d_input) const;

 private:
  RouterOptions options_;
};

}  // namespace turnout
