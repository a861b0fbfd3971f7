#pragma once

#include "core/random.h"
#include "ops/context.h"
#include "ops/routing_options.h"

// The router, from its logits [tokens, experts] on. Without options:
//   scores = softmax or sigmoid of the logits;  chosen = the top_k experts by score + bias
//   weights = scale · the chosen scores, divided by their sum if `normalize` is set

namespace turnout {

/// The seed and position of a router's random numbers. They depend on nothing else, so activation
/// recomputation repeats them.
struct RoutingRng {
  std::uint64_t seed = 0;
  Index step = 0, layer = 0;
  Index first_token = 0;  // The index of this call's first token among all those of the step.
  /// i64 [1]. If present it replaces `seed`, for a caller whose seed is on the device.
  Tensor seed_tensor{};

  std::string name_of(std::string_view purpose) const;
  /// Returns the generator for one purpose. The host must be able to read any `seed_tensor`.
  CounterRng generator(std::string_view purpose) const;
};

struct RoutingInputs {
  Tensor logits;             // f32 [tokens, experts]
  Index sequence_length;     // At least 1. The last sequence may be shorter.
  Tensor mask{};             // i64 [tokens]: 0 for padding, whose logits are not read. Optional.
  Tensor bias{};             // f32 [experts], added to the scores for selection only. Optional.
  Tensor previous_counts{};  // i64 [experts]: the last step's loads, for BalanceLoss::batch
  RoutingRng rng{};
};

/// The two auxiliary losses. With f an expert's share of the routes, and p its mean probability:
///   balance loss = experts · Σ f · p, which is 1 at perfect balance
///   z-loss = the mean over the tokens of  logsumexp(logits)²
enum RouterLoss : std::uint8_t { kBalanceLoss, kZLoss, kRouterLosses };

/// A router's losses and expert loads. Each call overwrites them.
struct RoutingReport {
  Tensor losses;   // f32 [kRouterLosses]
  Tensor counts;   // i64 [experts]: routes that asked for each, before any were dropped
  Tensor dropped;  // i64 [1]
};

struct Routing {
  Tensor chosen;    // i64 [tokens, top_k], best first, ties to the lower expert; -1 for no route
  Tensor weights;   // f32 [tokens, top_k]; 0 for no route
  Tensor selected;  // `chosen` as it was before any routes were dropped
  /// f32 [1 or sequences, experts]: the balance loss's gradient with respect to a token's
  /// probabilities.
  Tensor aux_gradient;

  static Routing allocate(Arena& arena, const RoutingOptions& options, const RoutingInputs& inputs);
};

void route_forward(Context& context, const RoutingOptions& options, const RoutingInputs& inputs,
                   const Routing& routing, const RoutingReport& report);

struct RoutingGradients {
  Tensor weights;  // f32 [tokens, top_k]
  float balance_loss = 0;
  float z_loss = 0;
  /// f32 [kRouterLosses]. If present it replaces `balance_loss` and `z_loss`, for a caller that has
  /// those gradients on the device.
  Tensor losses{};
};

/// Overwrites f32 `d_logits` [tokens, experts]. From `inputs` it reads only the logits, the
/// sequence length and the draws. With u the gradient with respect to the logarithm of each score
/// s:
///   d_logits = u - s · Σu for a softmax, or u · (1 - s) for a sigmoid
/// The z-loss adds 2 · d_z_loss · logsumexp(logits) · softmax(logits) / tokens.
void route_backward(Context& context, const RoutingOptions& options, const RoutingInputs& inputs,
                    const Routing& routing, const RoutingGradients& gradients,
                    const Tensor& d_logits);

/// Multiplies each element of [tokens, hidden] by its own draw from 1 ± `spread`. The same call on
/// the gradient is the backward pass.
void jitter(Context& context, const Tensor& input, float spread, const RoutingRng& rng,
            const Tensor& out, Write write = Write::overwrite);

/// Lowers by `rate` the f32 bias of each expert whose count is above the mean, and raises those
/// below it (Wang et al., Auxiliary-Loss-Free Load Balancing). `bias` is that of the experts from
/// `first` on.
void update_router_bias(Context& context, const Tensor& counts, float rate, const Tensor& bias,
                        Index first = 0);

}  // namespace turnout
