#include "ops/experts.h"

#include <algorithm>

#include "core/error.h"
#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {
namespace {

// What the two directions share.
class Layer : public ExpertCall {
 public:
  Layer(Context& its_context, const ExpertWeights& its_weights, const ExpertBatch& its_batch)
      : ExpertCall(its_context, its_weights, its_batch), steps(expert_steps(*this)) {}

  Tensor allocate_rows(std::string_view name, Index columns) const {
    return context.workspace().allocate(name, batch.preactivations.dtype(), {rows, columns});
  }

  // Fills `low_rank`, if there is an adapter.
  void reduce_rank(const RowSource& input, const Projection& projection,
                   const Tensor& low_rank) const {
    if (projection.lora_a)
      steps->project(input, {projection.lora_a}, {}, low_rank, projection.lora_scale);
  }

  void project_and_combine(const Tensor& input, const Projection& projection,
                           const Tensor& low_rank, const Tensor& out) const {
    const Tensor projected = allocate_rows("experts.projected", hidden);
    steps->project({input}, projection, low_rank, projected, 1);
    steps->combine(projected, out);
  }

  const std::unique_ptr<ExpertSteps> steps;
};

// The rows on one side of a projection, and on that side of its adapter.
struct ProjectionSide {
  RowSource rows;
  Tensor low_rank;
};

// Both low-rank sides already carry the adapter's scale.
void projection_gradients(Context& context, const Tensor& offsets, const ProjectionSide& d_out,
                          const ProjectionSide& input, const Projection& gradients, Write write) {
  const auto gradient = [&](const RowSource& left, const RowSource& right, const Tensor& out) {
    if (out) grouped_weight_gradient(context, left, right, offsets, out, write);
  };
  gradient(d_out.rows, input.rows, gradients.weight);
  gradient({d_out.low_rank}, input.rows, gradients.lora_a);
  gradient(d_out.rows, {input.low_rank}, gradients.lora_b);
}

}  // namespace

ExpertCall::ExpertCall(Context& its_context, const ExpertWeights& its_weights,
                       const ExpertBatch& its_batch)
    : context(its_context),
      weights(its_weights),
      batch(its_batch),
      tokens(batch.plan.route_row.size(0)),
      rows(batch.plan.rows()),
      saved_rows(std::min(rows, batch.preactivations.size(0))),
      hidden(weights.down.weight.size(1)),
      width(weights.down.weight.size(2)),
      sides(batch.activation.sides()) {
  const Index experts = check_offsets(batch.plan.offsets);
  check_projection("down", weights.down, {experts, hidden, width}, batch.low_rank.down, rows);
  check_projection("gate_up", weights.gate_up, {experts, sides * width, hidden},
                   batch.low_rank.gate_up, rows);
  check_rows("input", batch.input, {tokens, hidden});
  check_rows("preactivations", batch.preactivations, {saved_rows, sides * width});
  if (batch.route_weights)
    check_dense("route_weights", batch.route_weights, DType::f32, batch.plan.route_row.shape());
}

std::unique_ptr<ExpertSteps> expert_steps(const ExpertCall& call) {
  return kernels_of(call.context).expert_steps(call);
}

RoutePlan RoutePlan::allocate(Arena& arena, Index tokens, Index top_k, Index experts,
                              std::optional<Index> rows) {
  const Shape by_row{rows.value_or(tokens * top_k)};
  return {.offsets = arena.allocate("plan.offsets", DType::i64, {experts + 1}),
          .row_token = arena.allocate("plan.row_token", DType::i64, by_row),
          .row_route = arena.allocate("plan.row_route", DType::i64, by_row),
          .route_row = arena.allocate("plan.route_row", DType::i64, {tokens, top_k})};
}

void plan_routes(Context& context, const Tensor& chosen, const RoutePlan& plan) {
  if (chosen) check_dense("chosen", chosen, DType::i64, plan.route_row.shape());
  kernels_of(context).plan_routes(context, chosen, plan);
}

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
  const Tensor activations = layer.allocate_rows("experts.activations", layer.width);
  layer.reduce_rank(layer.routed_input(), weights.gate_up, batch.low_rank.gate_up);
  layer.steps->activate(activations);
  layer.reduce_rank({activations}, weights.down, batch.low_rank.down);
  layer.project_and_combine(activations, weights.down, batch.low_rank.down, out);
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
  if (d_route_weights)
    check_dense("d_route_weights", d_route_weights, DType::f32, batch.plan.route_row.shape());
  for (const Tensor& rows : {deltas.d_preactivations, deltas.activations}) {
    expect(!rows || rows.dtype() == batch.preactivations.dtype());
  }
  const Arena::Scope scope(context.workspace());
  layer.reduce_rank({deltas.d_out, batch.plan.row_token}, transposed(weights.down),
                    deltas.d_low_rank.down);
  if (batch.lacks_low_rank)
    layer.reduce_rank(layer.routed_input(), weights.gate_up, batch.low_rank.gate_up);

  const bool passes_activation = deltas.d_preactivations || d_input || d_route_weights;
  if (passes_activation) {
    check_rows("d_preactivations", deltas.d_preactivations,
               {layer.rows, layer.sides * layer.width});
    layer.steps->differentiate(deltas, d_route_weights);
  } else if (deltas.activations) {
    layer.steps->restore_activations(deltas.activations);
  }
  if (batch.lacks_low_rank)
    layer.reduce_rank({deltas.activations}, weights.down, batch.low_rank.down);
  if (!passes_activation) return;
  const Projection gate_up = transposed(weights.gate_up);
  layer.reduce_rank({deltas.d_preactivations}, gate_up, deltas.d_low_rank.gate_up);
  if (d_input)
    layer.project_and_combine(deltas.d_preactivations, gate_up, deltas.d_low_rank.gate_up, d_input);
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
