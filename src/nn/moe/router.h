#pragma once

#include "core/function_ref.h"
#include "nn/moe/router_options.h"
#include "nn/purpose.h"
#include "ops/routing.h"

namespace turnout {

class SequenceSplit;

/// Input jitter, a linear map to logits [tokens, experts], and top-k routing. The logits are f32 in
/// every precision.
class Router {
 public:
  /// Applies the map, or its transpose.
  using Map = FunctionRef<void(const Tensor& input, const Tensor& out, Write)>;

  struct Saved {
    RoutingInputs inputs{};
    Routing routing{};  // For the input's tokens.
    const SequenceSplit* split = nullptr;
    Routing whole{};  // Under a split, for all the micro-batch's.
  };

  explicit Router(const RouterOptions& options) : options_(options) {}

  /// `inputs` has all but the logits. The result lives in `saved`. Under a split, `input` is its
  /// slice, while `inputs` and the report are of the whole micro-batch.
  Saved forward(Context& context, Arena& saved, Purpose purpose, Map map, const Tensor& input,
                const RoutingInputs& inputs, const RoutingReport& report,
                const SequenceSplit* split = nullptr) const;

  /// Only for a pass that trains. Adds to `d_input`. The logits' gradient lives in `deltas`.
  void backward_input(Context& context, Arena& deltas, Map map_back, const Saved& saved,
                      const RoutingGradients& gradients, const Tensor& d_input) const;

 private:
  RouterOptions options_;
};

}  // namespace turnout
