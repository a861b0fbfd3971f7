#include "kernels/experts.h"

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/projection.h"
#include "kernels/cpu/views.h"
#include "kernels/travel.h"

namespace turnout {

using namespace cpu;

namespace {

// Room for one task's part of a row that is not kept.
struct SpareRow {
  float values[kMostBlockColumns];
};

// The checked sizes of a call, and the steps that its passes share.
class Layer {
 public:
  Layer(Context& context, const ExpertWeights& weights, const ExpertBatch& batch)
      : tokens(batch.plan.route_row.size(0)),
        rows(batch.plan.rows()),
        saved_rows(std::min(rows, batch.preactivations.size(0))),
        hidden(weights.down.weight.size(1)),
        width(weights.down.weight.size(2)),
        sides(batch.activation.sides()),
        groups(context, batch.plan.offsets, rows),
        context_(context),
        weights_(weights),
        batch_(batch) {
    check_projection("down", weights.down, {groups.count(), hidden, width}, batch.low_rank.down,
                     rows);
    check_projection("gate_up", weights.gate_up, {groups.count(), sides * width, hidden},
                     batch.low_rank.gate_up, rows);
    check_rows("input", batch.input, {tokens, hidden});
    check_rows("preactivations", batch.preactivations, {saved_rows, sides * width});
    if (batch.route_weights) {
      check_dense("route_weights", batch.route_weights, DType::f32, batch.plan.route_row.shape());
    }
  }

  GroupedProjection gate_up() const {
    return {context_,
            groups,
            {batch_.input, batch_.plan.row_token},
            weights_.gate_up,
            batch_.low_rank.gate_up,
            sides};
  }

  GroupedProjection down(const Tensor& activations) const {
    return {context_, groups, {activations}, weights_.down, batch_.low_rank.down};
  }

  GatedRows gated(const Tensor& gate_then_up, Index row, Index column) const {
    const Row gate = row_of(gate_then_up, row) + column;
    return {gate, gate + (sides - 1) * width};
  }

  float route_weight(Index row) const {
    if (!batch_.route_weights) return 1;
    return batch_.route_weights.data<float>()[batch_.plan.row_route.data<Index>()[row]];
  }

  // From the tokens, for the rows from `first_row` on. Saves the pre-activations that fit.
  void compute_activations(Index first_row, const Tensor& activations) const {
    gate_up().run(first_row, [&](const TileTask& task, Index row, float* sums) {
      SpareRow spare;
      const Row unkept(spare.values, batch_.preactivations.dtype());
      context_.simd().activate(batch_.activation, {sums, sums + (sides - 1) * task.side_stride()},
                               route_weight(row),
                               row < saved_rows ? gated(batch_.preactivations, row, task.column)
                                                : GatedRows{unkept, unkept},
                               row_of(activations, row) + task.column, task.columns);
    });
  }

  // From the saved pre-activations where there are any.
  void restore_activations(const Tensor& activations) const {
    const Tensor spare = worker_scratch(context_, "experts.spare", width);
    parallel_rows(context_, {saved_rows, width}, [&](Index row, Index, int worker) {
      if (row >= groups.end()) return;
      const Row unkept = row_of(spare, worker);
      context_.simd().activate(batch_.activation, gated(batch_.preactivations, row, 0),
                               route_weight(row), {unkept, unkept}, row_of(activations, row),
                               width);
    });
    compute_activations(saved_rows, activations);
  }

  // Puts the pre-activations that were not saved in the same rows of `out`.
  void recompute_overflow(const Tensor& out) const {
    gate_up().run(saved_rows, [&](const TileTask& task, Index row, float* sums) {
      for (Index side = 0; side < sides; ++side) {
        context_.simd().scale(sums + side * task.side_stride(), 1,
                              row_of(out, row) + (side * width + task.column), task.columns, false);
      }
    });
  }

  // out = for each token, the sum of its routes' projected rows, in order of choice.
  void combine(const GroupedProjection& projection, const Tensor& out) const {
    const Tensor projected = context_.workspace().allocate(
        "experts.projected", batch_.preactivations.dtype(), {rows, hidden});
    projection.run_into(projected);
    sum_rows(context_, projected, batch_.plan.route_row, out);
  }

  const Index tokens, rows, saved_rows, hidden, width, sides;
  const Groups groups;

 private:
  Context& context_;
  const ExpertWeights& weights_;
  const ExpertBatch& batch_;
};

// A route weight's gradient was summed one block of columns at a time.
void gather_route_gradients(const Context& context, const Tensor& partial_sums,
                            const RoutePlan& plan, const Tensor& d_route_weights) {
  check_dense("d_route_weights", d_route_weights, DType::f32, plan.route_row.shape());
  parallel_rows(context, {d_route_weights.elements(), 1}, [&](Index route, Index, int) {
    const Index row = plan.route_row.data<Index>()[route];
    float sum = 0;
    for (Index block = 0; row >= 0 && block < partial_sums.size(0); ++block) {
      sum += partial_sums.row<float>(block)[row];
    }
    d_route_weights.data<float>()[route] = sum;
  });
}

}  // namespace

ExpertDeltas ExpertDeltas::allocate(Arena& arena, const ExpertBatch& batch, const Tensor& d_out,
                                    Uses uses) {
  const auto rows_of = [&](bool wanted, std::string_view name, Index columns) {
    const Shape shape{batch.plan.rows(), columns};
    return wanted ? arena.allocate(name, batch.preactivations.dtype(), shape) : Tensor();
  };
  const Index columns = batch.preactivations.size(1);
  const auto& [gate_up, down] = batch.low_rank;
  return {
      .d_out = d_out,
      .d_preactivations = rows_of(uses.before_activation, "experts.d_preactivations", columns),
      .activations = rows_of(uses.down, "experts.activations", columns / batch.activation.sides()),
      .d_low_rank = {rows_of(static_cast<bool>(gate_up), "experts.d_low_rank", gate_up.size(1)),
                     rows_of(static_cast<bool>(down), "experts.d_low_rank", down.size(1))}};
}

void experts_forward(Context& context, const ExpertWeights& weights, const ExpertBatch& batch,
                     const Tensor& out) {
  const Layer layer(context, weights, batch);
  check_rows("out", out, {layer.tokens, layer.hidden});
  const Arena::Scope scope(context.workspace());
  const Tensor activations = context.workspace().allocate(
      "experts.activations", batch.preactivations.dtype(), {layer.rows, layer.width});

  layer.gate_up().reduce_rank();
  layer.compute_activations(0, activations);
  const GroupedProjection down = layer.down(activations);
  down.reduce_rank();
  layer.combine(down, out);
}

// The route weight scales the activation, so its gradient is <d_activation, activation> and the
// experts' outputs need not be kept (Guo et al., SonicMoE).
void experts_backward_input(Context& context, const ExpertWeights& weights,
                            const ExpertBatch& batch, const ExpertDeltas& deltas,
                            const Tensor& d_input, const Tensor& d_route_weights) {
  const Layer layer(context, weights, batch);
  check_rows("d_out", deltas.d_out, {layer.tokens, layer.hidden});
  if (deltas.activations) check_rows("activations", deltas.activations, {layer.rows, layer.width});
  if (d_input) check_rows("d_input", d_input, {layer.tokens, layer.hidden});
  const Arena::Scope scope(context.workspace());
  const GroupedProjection down(context, layer.groups, {deltas.d_out, batch.plan.row_token},
                               transposed(weights.down), deltas.d_low_rank.down);
  down.reduce_rank();
  if (batch.lacks_low_rank) layer.gate_up().reduce_rank();
  const Tensor& d_preactivations = deltas.d_preactivations;
  if (!d_preactivations && !d_input && !d_route_weights) {
    if (deltas.activations) layer.restore_activations(deltas.activations);
    if (batch.lacks_low_rank) layer.down(deltas.activations).reduce_rank();
    return;
  }

  // Each recomputed row lies where its gradient will, so recomputing takes no memory.
  check_rows("d_preactivations", d_preactivations, {layer.rows, layer.sides * layer.width});
  layer.recompute_overflow(d_preactivations);
  const Tensor partial_sums = context.workspace().allocate(
      "experts.d_route_weights", DType::f32, {down.product().column_blocks(), layer.rows});
  down.run(0, [&](const TileTask& task, Index row, float* sums) {
    SpareRow spare;
    const Tensor& saved = row < layer.saved_rows ? batch.preactivations : d_preactivations;
    partial_sums.row<float>(task.column / down.product().block_columns())[row] =
        context.simd().activate_backward(
            batch.activation, sums, layer.gated(saved, row, task.column), layer.route_weight(row),
            layer.gated(d_preactivations, row, task.column),
            deltas.activations ? row_of(deltas.activations, row) + task.column : spare.values,
            task.columns);
  });
  if (batch.lacks_low_rank) layer.down(deltas.activations).reduce_rank();
  if (d_route_weights) gather_route_gradients(context, partial_sums, batch.plan, d_route_weights);

  const GroupedProjection gate_up(context, layer.groups, {d_preactivations},
                                  transposed(weights.gate_up), deltas.d_low_rank.gate_up);
  gate_up.reduce_rank();
  if (d_input) layer.combine(gate_up, d_input);
}

void experts_backward_weights(Context& context, const ExpertBatch& batch,
                              const ExpertDeltas& deltas, const ExpertWeights& gradients,
                              Write write) {
  const RoutePlan& plan = batch.plan;
  projection_gradients(context, plan.offsets,
                       {{deltas.d_out, plan.row_token}, deltas.d_low_rank.down},
                       {{deltas.activations}, batch.low_rank.down}, gradients.down, write);
  projection_gradients(
      context, plan.offsets, {{deltas.d_preactivations}, deltas.d_low_rank.gate_up},
      {{batch.input, plan.row_token}, batch.low_rank.gate_up}, gradients.gate_up, write);
}

}  // namespace turnout
