// Tokens are gathered while they are packed, and the activation is the products' epilogue.

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/projection.h"
#include "kernels/cpu/views.h"
#include "kernels/travel.h"

namespace turnout::cpu {
namespace {

// Room for one task's part of a row that is not kept.
struct SpareRow {
  float values[kMostBlockColumns];
};

class CpuSteps : public ExpertSteps {
 public:
  explicit CpuSteps(const ExpertCall& call)
      : call_(call),
        batch_(call.batch),
        context_(call.context),
        groups_(context_, batch_.plan.offsets, call.rows) {}

  void project(const RowSource& input, const Projection& projection, const Tensor& low_rank,
               const Tensor& out, float factor) const override {
    GroupedProjection(context_, groups_, input, projection, low_rank).run_into(out, factor);
  }

  void activate(const Tensor& activations) const override { activate_from(0, activations); }

  void restore_activations(const Tensor& activations) const override {
    const Tensor spare = worker_scratch(context_, "experts.spare", call_.width);
    parallel_rows(context_, {call_.saved_rows, call_.width}, [&](Index row, Index, int worker) {
      if (row >= groups_.end()) return;
      const Row unkept = row_of(spare, worker);
      context_.simd().activate(batch_.activation, gated(batch_.preactivations, row, 0),
                               route_weight(row), {unkept, unkept}, row_of(activations, row),
                               call_.width);
    });
    activate_from(call_.saved_rows, activations);
  }

  void differentiate(const ExpertDeltas& deltas, const Tensor& d_route_weights) const override {
    // Each recomputed row lies where its gradient will, so recomputing takes no memory.
    recompute_overflow(deltas.d_preactivations);
    const GroupedProjection down(context_, groups_, {deltas.d_out, batch_.plan.row_token},
                                 transposed(call_.weights.down), deltas.d_low_rank.down);
    const Tensor partial_sums = context_.workspace().allocate(
        "experts.d_route_weights", DType::f32, {down.product().column_blocks(), call_.rows});
    down.run(0, [&](const TileTask& task, Index row, float* sums) {
      SpareRow spare;
      const Tensor& saved =
          row < call_.saved_rows ? batch_.preactivations : deltas.d_preactivations;
      partial_sums.row<float>(task.column / down.product().block_columns())[row] =
          context_.simd().activate_backward(
              batch_.activation, sums, gated(saved, row, task.column), route_weight(row),
              gated(deltas.d_preactivations, row, task.column),
              deltas.activations ? row_of(deltas.activations, row) + task.column : spare.values,
              task.columns);
    });
    if (d_route_weights) gather_route_gradients(partial_sums, d_route_weights);
  }

  void combine(const Tensor& rows, const Tensor& out) const override {
    sum_rows(context_, rows, batch_.plan.route_row, out);
  }

 private:
  GroupedProjection gate_up() const {
    return {
        context_,   groups_, call_.routed_input(), call_.weights.gate_up, batch_.low_rank.gate_up,
        call_.sides};
  }

  GatedRows gated(const Tensor& gate_then_up, Index row, Index column) const {
    const Row gate = row_of(gate_then_up, row) + column;
    return {gate, gate + (call_.sides - 1) * call_.width};
  }

  float route_weight(Index row) const {
    if (!batch_.route_weights) return 1;
    return batch_.route_weights.data<float>()[batch_.plan.row_route.data<Index>()[row]];
  }

  void activate_from(Index first_row, const Tensor& activations) const {
    gate_up().run(first_row, [&](const TileTask& task, Index row, float* sums) {
      SpareRow spare;
      const Row unkept(spare.values, batch_.preactivations.dtype());
      context_.simd().activate(
          batch_.activation, {sums, sums + (call_.sides - 1) * task.side_stride()},
          route_weight(row),
          row < call_.saved_rows ? gated(batch_.preactivations, row, task.column)
                                 : GatedRows{unkept, unkept},
          row_of(activations, row) + task.column, task.columns);
    });
  }

  // Puts the pre-activations that were not saved in the same rows of `out`.
  void recompute_overflow(const Tensor& out) const {
    gate_up().run(call_.saved_rows, [&](const TileTask& task, Index row, float* sums) {
      for (Index side = 0; side < call_.sides; ++side) {
        context_.simd().scale(sums + side * task.side_stride(), 1,
                              row_of(out, row) + (side * call_.width + task.column), task.columns,
                              false);
      }
    });
  }

  // A route weight's gradient was summed one block of columns at a time.
  void gather_route_gradients(const Tensor& partial_sums, const Tensor& d_route_weights) const {
    parallel_rows(context_, {d_route_weights.elements(), 1}, [&](Index route, Index, int) {
      const Index row = batch_.plan.route_row.data<Index>()[route];
      float sum = 0;
      for (Index block = 0; row >= 0 && block < partial_sums.size(0); ++block)
        sum += partial_sums.row<float>(block)[row];
      d_route_weights.data<float>()[route] = sum;
    });
  }

  const ExpertCall& call_;
  const ExpertBatch& batch_;
  Context& context_;
  Groups groups_;
};

}  // namespace

std::unique_ptr<ExpertSteps> expert_steps(const ExpertCall& call) {
  return std::make_unique<CpuSteps>(call);
}

}  // namespace turnout::cpu
