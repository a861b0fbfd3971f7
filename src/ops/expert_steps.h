#pragma once

#include <memory>

#include "ops/experts.h"
#include "ops/gemm.h"

// The interface between the expert layer's logic, which is in experts.cpp, and a back end.

namespace turnout {

/// Whether this is a dense layer on a GPU, which needs no permutation and takes dense GEMMs.
bool skips_routing(const ExpertBatch& batch);
/// `d_out` permuted to a row for each route. It is valid once experts_backward_input has begun.
RowSource routed_d_out(const ExpertBatch& batch, const ExpertDeltas& deltas);

/// The arguments of one call of the expert layer, and their checked sizes.
struct ExpertCall {
  ExpertCall(Context& its_context, const ExpertWeights& its_weights, const ExpertBatch& its_batch);

  RowSource routed_input() const { return routed_input_; }
  bool saves_all() const { return saved_rows == rows; }

  Context& context;
  const ExpertWeights& weights;
  const ExpertBatch& batch;
  const Index tokens, rows, saved_rows, hidden, width, sides;

 protected:
  RowSource routed_input_;
};

/// The steps of the expert layer that each back end implements, and may fuse internally. The caller
/// fills an adapter's low-rank rows before the step that reads them.
class ExpertSteps {
 public:
  ExpertSteps() = default;
  ExpertSteps(const ExpertSteps&) = delete;
  ExpertSteps& operator=(const ExpertSteps&) = delete;
  virtual ~ExpertSteps() = default;

  /// Permutes: out[i] = source.matrix[source.picks[i]]. It is called only on a back end whose GEMMs
  /// cannot gather their rows.
  virtual void gather(const RowSource& /*source*/, const Tensor& /*out*/) const {}
  /// A grouped GEMM, for each row and its expert e:
  ///   out = factor · (input · weight[e]ᵀ + low_rank · lora_b[e]ᵀ)
  virtual void project(const RowSource& input, const Projection& projection, const Tensor& low_rank,
                       const Tensor& out, float factor) const = 0;
  /// out [rows, hidden] = activations · downᵀ + route weight · down_bias, with any adapter's term.
  virtual void project_down(const Tensor& activations, const Tensor& out) const = 0;

  /// activations [rows, width] = route weight · activation(input · gate_upᵀ + gate_up_bias). It
  /// also saves the pre-activations of the first `saved_rows` rows.
  virtual void activate(const Tensor& activations) const = 0;
  /// Computes the same activations again, from the saved pre-activations where there are any.
  virtual void restore_activations(const Tensor& activations) const = 0;
  /// The backward pass through the down projection and the activation. From `deltas.d_out`, it
  /// fills `deltas.d_preactivations`, `deltas.activations` and `d_route_weights`. The
  /// activations' gradient is d_out · `down_transposed`ᵀ, plus any `addend` [rows, width].
  virtual void differentiate(const ExpertDeltas& deltas, const Projection& down_transposed,
                             const Tensor& addend, const Tensor& d_route_weights) const = 0;
  /// Unpermutes: each token's row of `out` is the sum of its routes' `rows`, in order of choice.
  virtual void combine(const Tensor& rows, const Tensor& out) const = 0;
};

/// Returns the steps of the call's back end.
std::unique_ptr<ExpertSteps> expert_steps(const ExpertCall& call);

}  // namespace turnout
