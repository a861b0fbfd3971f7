#pragma once

#include "core/random.h"
#include "ops/context.h"
#include "ops/routing_options.h"

// The gate: from logits to routes, their weights, and two losses.

namespace turnout {

/// Names a gate's random numbers. They depend on nothing else, so a recomputation repeats them.
struct RoutingRng {
  std::uint64_t seed = 0;
  Index step = 0, layer = 0;
  Index first_token = 0;  // Of this call, among all those of the step.
  /// i64 [1], in the place of `seed` for a caller that has it on the device.
  Tensor seed_tensor{};

  std::string name_of(std::string_view purpose) const;
  /// For the host, which must be able to read any `seed_tensor`.
  CounterRng stream(std::string_view purpose) const;
};

struct RoutingInputs {
  Tensor logits;             // f32 [tokens, experts]
  Index sequence_length;     // At least 1. The last sequence may be shorter.
  Tensor mask{};             // i64 [tokens]: 0 for padding, whose logits are not read. Optional.
  Tensor bias{};             // f32 [experts], added to the scores for selection only. Optional.
  Tensor previous_counts{};  // i64 [experts], for the whole-batch balance loss.
  RoutingRng draws{};
};

/// The balance loss is 1 at perfect balance. The z-loss is the mean square of the logits'
/// log-sum-exp.
enum RouterLoss : std::uint8_t { kBalanceLoss, kZLoss, kRouterLosses };

/// What a gate measured. Each call overwrites it.
struct RoutingReport {
  Tensor losses;   // f32 [kRouterLosses]
  Tensor counts;   // i64 [experts]: routes that asked for each, before any were dropped
  Tensor dropped;  // i64 [1]
};

struct Routing {
  Tensor chosen;    // i64 [tokens, top_k], best first, ties to the lower expert; -1 for no route
  Tensor weights;   // f32 [tokens, top_k]; 0 for no route
  Tensor selected;  // As `chosen`, before any were dropped.
  /// f32 [1 or sequences, experts]: the balance loss's gradient by a token's probabilities.
  Tensor aux_gradient;

  static Routing allocate(Arena& arena, const RoutingOptions& options, const RoutingInputs& inputs);
};

void route_forward(Context& context, const RoutingOptions& options, const RoutingInputs& inputs,
                   const Routing& routing, const RoutingReport& report);

struct RoutingGradients {
  Tensor weights;  // f32 [tokens, top_k]
  float balance_loss = 0;
  float z_loss = 0;
  /// f32 [kRouterLosses], in the place of those two for a caller that has them on the device.
  Tensor losses{};
};

/// Of `inputs` it needs the logits, the sequence length and the draws.
void route_backward(Context& context, const RoutingOptions& options, const RoutingInputs& inputs,
                    const Routing& routing, const RoutingGradients& gradients,
                    const Tensor& d_logits);

/// Multiplies each element of [tokens, hidden] by its own draw from 1 ± `spread`. The same call on
/// the gradient is the backward pass.
void jitter(Context& context, const Tensor& input, float spread, const RoutingRng& draws,
            const Tensor& out, Write write = Write::overwrite);

/// Lowers by `rate` the f32 bias of each expert whose count is above the mean, and raises those
/// below it (Wang et al., Auxiliary-Loss-Free Load Balancing). `bias` is that of the experts from
/// `first` on.
void update_router_bias(Context& context, const Tensor& counts, float rate, const Tensor& bias,
                        Index first = 0);

}  // namespace turnout
