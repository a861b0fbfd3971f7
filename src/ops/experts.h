#pragma once

#include <optional>

#include "ops/activation.h"
#include "ops/dropout.h"
#include "ops/linear.h"

// The fused, dropless expert layer: permute, grouped GEMM, activation, grouped GEMM, unpermute. For
// each token x [hidden],
//   out = Σ over its routes of  down[e] · (weight · activation(gate_up[e] · x))
// where a route is a token's choice of one expert e, with its weight. On the CPU, the activation
// and the weight are applied in the first GEMM's epilogue.
//
// Only the input and the pre-activations, gate_up[e] · x, are saved. The backward pass recomputes
// the activation and gets the route weight's gradient from it, so the experts' outputs are not
// needed. Pre-activations that were not saved are recomputed into the buffer that their gradient
// will take.
//
// A LoRA adapter extends a GEMM's inner dimension by its rank: [x, s · x · Aᵀ] · [W, B]ᵀ. The input
// gradient is the same code on the transposed projection, and a frozen weight's gradient is never
// formed. Under dropout A reads a masked copy of x, and the adapter's term of the input gradient is
// a GEMM of its own, since only that term is masked.

namespace turnout {

/// The permutation that sorts routes by expert, then by token. Each route becomes a row of the
/// grouped GEMMs, and those with no expert take any rows that are left. All tensors are i64.
/// A route's number is token · top_k + choice.
struct RoutePlan {
  Tensor offsets;    // [experts + 1]: where each expert's rows start
  Tensor row_token;  // [rows]: each row's token
  Tensor row_route;  // [rows]: each row's route
  Tensor route_row;  // [tokens, top_k]: each route's row, or -1 if it has no expert

  /// `rows` is a bound on the routes that have an expert. By default it is tokens · top_k.
  static RoutePlan allocate(Arena& arena, Index tokens, Index top_k, Index experts,
                            std::optional<Index> rows = {});
  Index rows() const { return row_token.size(0); }
};

/// Fills `plan` from i64 `chosen` [tokens, top_k], in which -1 or the number of experts means no
/// route. If `chosen` is absent, every route goes to expert 0.
void plan_routes(Context& context, const Tensor& chosen, const RoutePlan& plan);

struct ExpertWeights {
  Projection gate_up;  // [experts, sides · width, hidden], with the gate's rows first
  Projection down;     // [experts, hidden, width]
  /// f32 [experts, sides · width] and [experts, hidden]. Either may be absent. The route's weight
  /// multiplies the second.
  Tensor gate_up_bias{}, down_bias{};
};

/// lora_scale · input · lora_aᵀ, of shape [rows, rank], for each projection that has an adapter.
struct AdapterRows {
  Tensor gate_up{}, down{};
};

/// Dropout on each adapter's input, if it has any. A token has the same mask in all its experts.
/// The projection's lora_scale must include 1 / (1 - rate).
struct AdapterMasks {
  std::optional<DropoutMask> gate_up{}, down{};
};

/// All that the backward pass needs. The forward pass writes `preactivations` and `low_rank`.
struct ExpertBatch {
  Tensor input;          // [tokens, hidden]
  Tensor route_weights;  // f32 [tokens, top_k]; absent means all ones
  RoutePlan plan;
  Activation activation;
  /// [at most rows, sides · width]. The backward pass recomputes the rows that do not
  /// fit, to the same bits.
  Tensor preactivations;
  AdapterRows low_rank{};
  /// If set, no forward pass has run, so experts_backward_input fills `low_rank`. It then needs
  /// ExpertDeltas::activations.
  bool lacks_low_rank = false;
  /// If set, the plan has one expert and was made with no `chosen`, so row i is token i.
  bool is_dense = false;
  AdapterMasks masks{};
};

/// What experts_backward_input leaves for experts_backward_weights.
struct ExpertDeltas {
  Tensor d_out;             // [tokens, hidden], from the caller
  Tensor d_preactivations;  // [rows, sides · width]
  Tensor activations;       // [rows, width], times the route's weight
  AdapterRows d_low_rank{};
  Tensor d_out_by_row{};  // [rows, hidden]: `d_out` permuted, which only a GPU needs

  /// Which gradients will be asked for. Buffers that only the others need are left absent.
  struct Uses {
    bool before_activation = true;  // The gradient of the input, the route weights or gate_up.
    bool down = true;
  };
  static ExpertDeltas allocate(Arena& arena, const ExpertBatch& batch, const Tensor& d_out,
                               Uses uses);
};

void experts_forward(Context& context, const ExpertWeights& weights, const ExpertBatch& batch,
                     const Tensor& out);

/// Fills `deltas`, `d_input` [tokens, hidden] and f32 `d_route_weights` [tokens, top_k]. Either
/// gradient may be absent, and then is not computed. For each route, with a the activation:
///   d_a = d_out · down[e];  d_route_weight = <d_a, a>
///   d_preactivations = weight · d_a through the activation's derivative
///   d_input = Σ over the token's routes of  d_preactivations · gate_up[e]
void experts_backward_input(Context& context, const ExpertWeights& weights,
                            const ExpertBatch& batch, const ExpertDeltas& deltas,
                            const Tensor& d_input, const Tensor& d_route_weights);

/// Over each expert's rows, d_down = d_outᵀ · activations and d_gate_up = d_preactivationsᵀ ·
/// input. Any tensor of `gradients` may be absent, and then is not computed.
void experts_backward_weights(Context& context, const ExpertBatch& batch,
                              const ExpertDeltas& deltas, const ExpertWeights& gradients,
                              Write write);

}  // namespace turnout
