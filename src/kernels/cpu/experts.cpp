#include "kernels/experts.h"

#include <array>

#include "kernels/cpu/groups.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/tiles.h"
#include "kernels/cpu/views.h"
#include "kernels/gemm.h"

namespace turnout {

using namespace cpu;

namespace {

// The checked sizes of a call, and access to its rows.
class Layer {
 public:
  Layer(const Context& context, const ExpertWeights& weights, const ExpertBatch& batch)
      : tokens(batch.plan.route_row.size(0)),
        rows(batch.plan.route_row.elements()),
        hidden(weights.down.size(1)),
        width(weights.down.size(2)),
        groups(context, batch.plan.offsets, rows),
        batch_(batch) {
    check_operand("down", weights.down, {groups.count(), hidden, width});
    check_operand("gate_up", weights.gate_up, {groups.count(), 2 * width, hidden});
    check_rows("input", batch.input, {tokens, hidden});
    check_rows("preactivations", batch.preactivations, {rows, 2 * width});
    if (batch.route_weights) {
      check_dense("route_weights", batch.route_weights, DType::f32, batch.plan.route_row.shape());
    }
  }

  // Runs a product whose left side is each expert's tokens, picked out of a [tokens, hidden]
  // matrix.
  void over_tokens(const TiledProduct& product, const Tensor& matrix,
                   FunctionRef<void(const TileTask&, const Operand&, Index)> body) const {
    product.run(
        groups.count(), [&](Index g) { return GroupExtent{groups.rows(g), hidden}; },
        [&](const TileTask& task) {
          const Index first = groups.first(task.group);
          body(task, operand_of(matrix, 0, batch_.plan.row_token.data<Index>() + first), first);
        });
  }

  GatedRows gated(const Tensor& gate_then_up, Index row, Index column) const {
    const Row gate = row_of(gate_then_up, row) + column;
    return {gate, gate + width};
  }

  float route_weight(Index row) const {
    if (!batch_.route_weights) return 1;
    return batch_.route_weights.data<float>()[batch_.plan.row_route.data<Index>()[row]];
  }

  const Index tokens, rows, hidden, width;
  const Groups groups;

 private:
  const ExpertBatch& batch_;
};

// out = for each token, the sum over its routes of rows · weightsᵀ, in order of choice.
void project_and_combine(Context& context, const Tensor& rows, const Tensor& weights,
                         const RoutePlan& plan, const Tensor& out) {
  const Index hidden = out.size(1);
  const Tensor projected =
      context.workspace().allocate("experts.projected", rows.dtype(), {rows.size(0), hidden});
  grouped_forward(context, rows, weights, plan.offsets, projected);

  const Tensor scratch = worker_scratch(context, "experts.sum", hidden);
  parallel_rows(context, {out.size(0), hidden}, [&](Index token, Index, int worker) {
    auto* sum = scratch.row<float>(worker);
    clear(sum, hidden);
    for (Index choice = 0; choice < plan.route_row.size(1); ++choice) {
      const Index row = plan.route_row.row<Index>(token)[choice];
      if (row >= 0) context.simd().scale(row_of(projected, row), 1, sum, hidden, true);
    }
    context.simd().scale(sum, 1, row_of(out, token), hidden, false);
  });
}

// A route weight's gradient was summed one block of columns at a time.
void gather_route_gradients(const Context& context, const Tensor& partial_sums,
                            const RoutePlan& plan, const Tensor& d_route_weights) {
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

ExpertDeltas ExpertDeltas::allocate(Arena& arena, const ExpertBatch& batch, const Tensor& d_out) {
  const Tensor& saved = batch.preactivations;
  return {
      .d_out = d_out,
      .d_preactivations = arena.allocate("experts.d_preactivations", saved.dtype(), saved.shape()),
      .activations =
          arena.allocate("experts.activations", saved.dtype(), {saved.size(0), saved.size(1) / 2})};
}

void experts_forward(Context& context, const ExpertWeights& weights, const ExpertBatch& batch,
                     const Tensor& out) {
  const Layer layer(context, weights, batch);
  check_rows("out", out, {layer.tokens, layer.hidden});
  const Arena::Scope scope(context.workspace());
  const Tensor activations = context.workspace().allocate(
      "experts.activations", batch.preactivations.dtype(), {layer.rows, layer.width});

  const TiledProduct product(context, is_bf16(batch.input) && is_bf16(weights.gate_up), layer.width,
                             2);
  layer.over_tokens(product, batch.input, [&](const TileTask& task, Operand tokens, Index first) {
    const Operand gate = operand_of(weights.gate_up, task.group);
    const std::array gate_and_up{gate, gate.from(layer.width, 0)};
    task.multiply(tokens, gate_and_up, [&](Index at, const Tile& sums) {
      for (Index i = 0, row = first + at; i < sums.rows; ++i, ++row) {
        context.simd().swiglu_forward({sums.row(i), sums.row(i) + task.side_stride()},
                                      layer.route_weight(row),
                                      layer.gated(batch.preactivations, row, task.column),
                                      row_of(activations, row) + task.column, task.columns);
      }
    });
  });
  project_and_combine(context, activations, weights.down, batch.plan, out);
}

// The route weight scales the activation, so its gradient is <d_activation, activation> and the
// experts' outputs need not be kept (Guo et al., SonicMoE).
void experts_backward_input(Context& context, const ExpertWeights& weights,
                            const ExpertBatch& batch, const ExpertDeltas& deltas,
                            const Tensor& d_input, const Tensor& d_route_weights) {
  const Layer layer(context, weights, batch);
  check_rows("d_out", deltas.d_out, {layer.tokens, layer.hidden});
  check_rows("d_preactivations", deltas.d_preactivations, {layer.rows, 2 * layer.width});
  check_rows("activations", deltas.activations, {layer.rows, layer.width});
  if (d_input) check_rows("d_input", d_input, {layer.tokens, layer.hidden});
  if (d_route_weights) {
    check_dense("d_route_weights", d_route_weights, DType::f32, batch.plan.route_row.shape());
  }
  const Arena::Scope scope(context.workspace());
  const TiledProduct product(context, is_bf16(deltas.d_out) && is_bf16(weights.down), layer.width);
  const Tensor partial_sums = context.workspace().allocate("experts.d_route_weights", DType::f32,
                                                           {product.column_blocks(), layer.rows});

  layer.over_tokens(product, deltas.d_out, [&](const TileTask& task, Operand d_out, Index first) {
    auto* d_weights = partial_sums.row<float>(task.column / product.block_columns());
    const Operand down = operand_of(weights.down, task.group).transposed();
    task.multiply(d_out, down, [&](Index at, const Tile& sums) {
      for (Index i = 0, row = first + at; i < sums.rows; ++i, ++row) {
        d_weights[row] = context.simd().swiglu_backward(
            sums.row(i), layer.gated(batch.preactivations, row, task.column),
            layer.route_weight(row), layer.gated(deltas.d_preactivations, row, task.column),
            row_of(deltas.activations, row) + task.column, task.columns);
      }
    });
  });
  if (d_route_weights) gather_route_gradients(context, partial_sums, batch.plan, d_route_weights);
  if (d_input) {
    project_and_combine(context, deltas.d_preactivations, weights.gate_up.transposed(), batch.plan,
                        d_input);
  }
}

void experts_backward_weights(Context& context, const ExpertBatch& batch,
                              const ExpertDeltas& deltas, const ExpertWeights& gradients,
                              Write write) {
  const RoutePlan& plan = batch.plan;
  if (gradients.down) {
    grouped_weight_gradient(context, {deltas.d_out, plan.row_token}, {deltas.activations},
                            plan.offsets, gradients.down, write);
  }
  if (gradients.gate_up) {
    grouped_weight_gradient(context, {deltas.d_preactivations}, {batch.input, plan.row_token},
                            plan.offsets, gradients.gate_up, write);
  }
}

}  // namespace turnout
