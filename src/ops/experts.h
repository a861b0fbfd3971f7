#pragma once

#include <optional>

#include "ops/activation.h"
#include "ops/linear.h"

// The fused, dropless expert layer. For each token x,
//   out = Σ over its routes of  weight · down[e] · activation(gate_up[e] · x).

namespace turnout {

/// Routes sorted by expert, then by token; those that go nowhere take any rows that are left. Each
/// becomes a row of the grouped products. A route's number is token · top_k + choice. All are i64.
struct RoutePlan {
  Tensor offsets;    // [experts + 1]
  Tensor row_token;  // [rows]
  Tensor row_route;  // [rows]
  Tensor route_row;  // [tokens, top_k]; -1 where there is no route

  /// `rows` bounds the routes that go somewhere; by default all may.
  static RoutePlan allocate(Arena& arena, Index tokens, Index top_k, Index experts,
                            std::optional<Index> rows = {});
  Index rows() const { return row_token.size(0); }
};

/// `chosen` is i64 [tokens, top_k]: an expert, or for none -1 or the number of experts. If it is
/// absent, every route goes to expert 0.
void plan_routes(Context& context, const Tensor& chosen, const RoutePlan& plan);

struct ExpertWeights {
  Projection gate_up;  // From hidden to sides · width, gate first.
  Projection down;     // From width to hidden.
};

/// [rows, rank] for each projection that has an adapter: what passes between its two factors.
struct AdapterRows {
  Tensor gate_up{}, down{};
};

/// All that the backward pass needs from the forward pass, which writes the last two.
struct ExpertBatch {
  Tensor input;          // [tokens, hidden]
  Tensor route_weights;  // f32 [tokens, top_k]; absent means all ones
  RoutePlan plan;
  Activation activation;
  /// [at most rows, sides · width]. The backward pass recomputes the rows that do not
  /// fit, to the same bits.
  Tensor preactivations;
  AdapterRows low_rank{};
  /// No forward pass has run, so the input gradient fills `low_rank`. It then needs `activations`.
  bool lacks_low_rank = false;
  /// The plan was made with no `chosen`, for one expert, so the rows are the tokens as they stand.
  bool is_dense = false;
};

/// What the input gradient leaves for the weight gradient.
struct ExpertDeltas {
  Tensor d_out;             // [tokens, hidden], given
  Tensor d_preactivations;  // [rows, sides · width]
  Tensor activations;       // [rows, width], times the route's weight
  AdapterRows d_low_rank{};
  Tensor d_out_by_row{};  // [rows, hidden], on a device that must copy rows to multiply them

  /// Which gradients will be asked for. What only the others need is left absent.
  struct Uses {
    bool before_activation = true;  // Those of the input, the route weights or gate_up.
    bool down = true;
  };
  static ExpertDeltas allocate(Arena& arena, const ExpertBatch& batch, const Tensor& d_out,
                               Uses uses);
};

void experts_forward(Context& context, const ExpertWeights& weights, const ExpertBatch& batch,
                     const Tensor& out);

/// Fills `deltas`. Either gradient may be absent, and then is not computed.
void experts_backward_input(Context& context, const ExpertWeights& weights,
                            const ExpertBatch& batch, const ExpertDeltas& deltas,
                            const Tensor& d_input, const Tensor& d_route_weights);

/// Any tensor of `gradients` may be absent, and then is not computed.
void experts_backward_weights(Context& context, const ExpertBatch& batch,
                              const ExpertDeltas& deltas, const ExpertWeights& gradients,
                              Write write);

}  // namespace turnout
