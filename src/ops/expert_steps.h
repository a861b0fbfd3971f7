#pragma once

#include <memory>

#include "ops/experts.h"
#include "ops/gemm.h"

// The seam between the expert layer's logic, which is in experts.cpp, and a device.

namespace turnout {

/// Whether the device multiplies a dense layer's tokens as they stand, and ignores its plan.
bool skips_routing(const ExpertBatch& batch);
/// `d_out` with a row for each route, once the input gradient has begun.
RowSource routed_d_out(const ExpertBatch& batch, const ExpertDeltas& deltas);

/// A call's arguments, and their checked sizes.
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

/// A device may fuse within each of these. An adapter's low-rank rows are filled before them.
class ExpertSteps {
 public:
  ExpertSteps() = default;
  ExpertSteps(const ExpertSteps&) = delete;
  ExpertSteps& operator=(const ExpertSteps&) = delete;
  virtual ~ExpertSteps() = default;

  /// Copies picked rows. Only a device whose products cannot follow picks is asked to.
  virtual void gather(const RowSource& /*source*/, const Tensor& /*out*/) const {}
  /// out = factor · each row times its expert's projection.
  virtual void project(const RowSource& input, const Projection& projection, const Tensor& low_rank,
                       const Tensor& out, float factor) const = 0;
  /// From the tokens, times the routes' weights. Saves the pre-activations that fit.
  virtual void activate(const Tensor& activations) const = 0;
  /// The same values, from what was saved.
  virtual void restore_activations(const Tensor& activations) const = 0;
  /// From `deltas.d_out`, fills its pre-activations' gradient and its activations.
  virtual void differentiate(const ExpertDeltas& deltas, const Tensor& d_route_weights) const = 0;
  /// out = for each token, the sum of its routes' rows, in order of choice.
  virtual void combine(const Tensor& rows, const Tensor& out) const = 0;
};

/// Those of the call's back end.
std::unique_ptr<ExpertSteps> expert_steps(const ExpertCall& call);

}  // namespace turnout
