#include "ops/experts.h"

#include <algorithm>

#include "core/error.h"
#include "core/function_ref.h"
#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {
namespace {

// The CPU's GEMMs gather rows as they read them. A GPU's need a permuted copy.
bool multiplies_whole_matrices(const ExpertBatch& batch) {
  return batch.plan.offsets.device() == Device::cuda;
}

bool copies_rows(const ExpertBatch& batch) {
  return multiplies_whole_matrices(batch) && !batch.is_dense;
}

RowSource by_row(const ExpertBatch& batch, const Tensor& by_token) {
  if (skips_routing(batch)) return {by_token};
  return {by_token, batch.plan.row_token, batch.plan.route_row};
}

// The input of gate_up's adapter. Under dropout it is a copy in the workspace.
RowSource masked_tokens(Context& context, const ExpertBatch& batch, const RowSource& unmasked) {
  const auto& mask = batch.masks.gate_up;
  return mask ? by_row(batch, masked(context, *mask, batch.input)) : unmasked;
}

// The input of down's adapter, likewise.
RowSource masked_activations(Context& context, const ExpertBatch& batch,
                             const Tensor& activations) {
  const auto& mask = batch.masks.down;
  return {mask ? masked(context, mask->by_row(batch.plan.row_token), activations) : activations};
}

// The steps that the forward and backward passes share.
class Layer : public ExpertCall {
 public:
  Layer(Context& its_context, const ExpertWeights& its_weights, const ExpertBatch& its_batch)
      : ExpertCall(its_context, its_weights, its_batch), steps(expert_steps(*this)) {}

  Tensor allocate_rows(std::string_view name, Index columns) const {
    return context.workspace().allocate(name, batch.preactivations.dtype(), {rows, columns});
  }

  // On a GPU, one permuted copy of the tokens serves every GEMM of a call. It is allocated even if
  // no GEMM reads it, because the last GEMM's output reuses the buffer.
  void gather_input(bool is_read) {
    if (!copies_rows(batch)) return;
    token_rows_ =
        context.workspace().allocate("experts.tokens", batch.input.dtype(), {rows, hidden});
    if (!is_read) return;
    steps->gather(routed_input_, token_rows_);
    routed_input_ = {token_rows_};
  }

  // If there is an adapter, low_rank = lora_scale · input · lora_aᵀ.
  void reduce_rank(const RowSource& input, const Projection& projection,
                   const Tensor& low_rank) const {
    if (projection.lora_a)
      steps->project(input, {projection.lora_a}, {}, low_rank, projection.lora_scale);
  }

  void fill_gate_up_low_rank() const {
    const Arena::Scope scope(context.workspace());
    reduce_rank(masked_tokens(context, batch, routed_input_), weights.gate_up,
                batch.low_rank.gate_up);
  }

  void fill_down_low_rank(const Tensor& activations) const {
    const Arena::Scope scope(context.workspace());
    reduce_rank(masked_activations(context, batch, activations), weights.down, batch.low_rank.down);
  }

  // Under dropout, the adapter's term of the activations' gradient is mask ⊙ (d_low_rank · A).
  void differentiate(const ExpertDeltas& deltas, const Tensor& d_route_weights) const {
    const Projection down = transposed(weights.down);
    const auto& mask = batch.masks.down;
    if (!mask) return steps->differentiate(deltas, down, {}, d_route_weights);
    const Arena::Scope scope(context.workspace());
    const Tensor term = allocate_rows("lora.d_input", width);
    steps->project({deltas.d_low_rank.down}, {down.lora_b}, {}, term, 1);
    apply_mask(context, mask->by_row(batch.plan.row_token), term, term);
    steps->differentiate(deltas, {down.weight}, term, d_route_weights);
  }

  // A token's experts share its mask, so their adapters' terms are summed first and masked once.
  void differentiate_input(const ExpertDeltas& deltas, const Tensor& d_input) const {
    const auto project_back = [&](const Tensor& d_rows, const Projection& projection,
                                  const Tensor& out) {
      const Arena::Scope scope(context.workspace());
      project_and_combine(
          [&](const Tensor& projected) {
            steps->project({d_rows}, projection, deltas.d_low_rank.gate_up, projected, 1);
          },
          out);
    };
    const Projection gate_up = transposed(weights.gate_up);
    const auto& mask = batch.masks.gate_up;
    if (!mask) return project_back(deltas.d_preactivations, gate_up, d_input);
    project_back(deltas.d_preactivations, {gate_up.weight}, d_input);
    const Tensor term =
        context.workspace().allocate("lora.d_input", d_input.dtype(), d_input.shape());
    project_back(deltas.d_low_rank.gate_up, {gate_up.lora_b}, term);
    apply_mask(context, *mask, term, d_input, Write::accumulate);
  }

  // `project` fills [rows, hidden].
  void project_and_combine(FunctionRef<void(const Tensor&)> project, const Tensor& out) const {
    if (skips_routing(batch)) return project(out);
    const bool has_room = token_rows_ && token_rows_.dtype() == batch.preactivations.dtype();
    const Tensor projected = has_room ? token_rows_ : allocate_rows("experts.projected", hidden);
    project(projected);
    steps->combine(projected, out);
  }

  // d_route_weight += <d_out, down_bias[e]>, as a GEMM with one output for each row.
  void differentiate_down_bias(const RowSource& d_out, const Tensor& d_route_weights) const {
    const Tensor& bias = weights.down_bias;
    const Tensor terms = context.workspace().allocate("experts.bias_terms", DType::f32, {rows, 1});
    steps->project(d_out, {bias.reshaped({bias.size(0), 1, hidden})}, {}, terms, 1);
    sum_rows(context, terms, batch.plan.route_row.as_column(), d_route_weights.as_column(),
             Write::accumulate);
  }

  const std::unique_ptr<ExpertSteps> steps;

 private:
  Tensor token_rows_;
};

// A projection's input or output gradient, and the low-rank rows that are computed from it.
struct ProjectionSide {
  RowSource rows;
  Tensor low_rank;
};

// Both low-rank operands already carry the adapter's scale:
//   d_weight = d_outᵀ · input;  d_lora_a = d_low_rankᵀ · input;  d_lora_b = d_outᵀ · low_rank
// `adapter_input` gives the input as A read it.
void projection_gradients(Context& context, const ExpertBatch& batch, const ProjectionSide& d_out,
                          const ProjectionSide& input, FunctionRef<RowSource()> adapter_input,
                          const Projection& gradients, Write write) {
  const Arena::Scope scope(context.workspace());
  const auto gradient = [&](const RowSource& left, const RowSource& right, const Tensor& out) {
    if (!out) return;
    skips_routing(batch) && out.stride(2) == 1
        ? matmul(context, left.matrix.transposed(), right.matrix, out[0], write)
        : grouped_weight_gradient(context, left, right, batch.plan.offsets, out, write);
  };
  gradient(d_out.rows, input.rows, gradients.weight.dense());
  if (gradients.lora_a) gradient({d_out.low_rank}, adapter_input(), gradients.lora_a);
  gradient(d_out.rows, {input.low_rank}, gradients.lora_b);
}

// d_bias[e] = Σ over e's rows of  route weight · d_rows, as a weight gradient with one input.
// Absent `route_weights` are ones.
void bias_gradient(Context& context, const RoutePlan& plan, const Tensor& route_weights,
                   const RowSource& d_rows, const Tensor& d_bias, Write write) {
  if (!d_bias) return;
  check_dense("d_bias", d_bias, DType::f32, {plan.offsets.size(0) - 1, d_rows.matrix.size(1)});
  const Arena::Scope scope(context.workspace());
  const Tensor factors =
      context.workspace().allocate("experts.factors", DType::f32, {plan.rows(), 1});
  route_weights ? gather_rows(context, route_weights.as_column(), plan.row_route, factors)
                : fill(context, factors, 1);
  grouped_weight_gradient(context, {factors}, d_rows, plan.offsets,
                          d_bias.reshaped({d_bias.size(0), 1, d_bias.size(1)}), write);
}

}  // namespace

bool skips_routing(const ExpertBatch& batch) {
  return multiplies_whole_matrices(batch) && batch.is_dense;
}

RowSource routed_d_out(const ExpertBatch& batch, const ExpertDeltas& deltas) {
  return deltas.d_out_by_row ? RowSource{deltas.d_out_by_row} : by_row(batch, deltas.d_out);
}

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
      sides(batch.activation.sides()),
      routed_input_(by_row(batch, batch.input)) {
  const Index experts = check_offsets(batch.plan.offsets);
  expect(!batch.is_dense || (experts == 1 && rows == tokens));
  check_projection("down", weights.down, {experts, hidden, width}, batch.low_rank.down, rows);
  check_projection("gate_up", weights.gate_up, {experts, sides * width, hidden},
                   batch.low_rank.gate_up, rows);
  expect((!batch.masks.gate_up || weights.gate_up.lora_a) &&
         (!batch.masks.down || weights.down.lora_a));
  if (weights.gate_up_bias)
    check_dense("gate_up_bias", weights.gate_up_bias, DType::f32, {experts, sides * width});
  if (weights.down_bias) check_dense("down_bias", weights.down_bias, DType::f32, {experts, hidden});
  require(batch.activation.limit > 0 &&
              (batch.activation.gated ||
               (!batch.activation.is_clamped() && !batch.activation.is_interleaved)),
          "limit must be positive, and only a gated activation can be clamped or interleaved");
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
                     rows_of(static_cast<bool>(down), "experts.d_low_rank", down.size(1))},
      .d_out_by_row = copies_rows(batch) ? arena.allocate("experts.d_out_by_row", d_out.dtype(),
                                                          {batch.plan.rows(), d_out.size(1)})
                                         : Tensor()};
}

void experts_forward(Context& context, const ExpertWeights& weights, const ExpertBatch& batch,
                     const Tensor& out) {
  Layer layer(context, weights, batch);
  check_rows("out", out, {layer.tokens, layer.hidden});
  const Arena::Scope scope(context.workspace());
  const Tensor activations = layer.allocate_rows("experts.activations", layer.width);
  layer.gather_input(true);
  layer.fill_gate_up_low_rank();
  layer.steps->activate(activations);
  layer.fill_down_low_rank(activations);
  layer.project_and_combine(
      [&](const Tensor& rows) { layer.steps->project_down(activations, rows); }, out);
}

// The route weight scales the activation, so its gradient is <d_activation, activation> and the
// experts' outputs need not be kept (Guo et al., SonicMoE).
void experts_backward_input(Context& context, const ExpertWeights& weights,
                            const ExpertBatch& batch, const ExpertDeltas& deltas,
                            const Tensor& d_input, const Tensor& d_route_weights) {
  Layer layer(context, weights, batch);
  check_rows("d_out", deltas.d_out, {layer.tokens, layer.hidden});
  if (deltas.activations) check_rows("activations", deltas.activations, {layer.rows, layer.width});
  if (d_input) check_rows("d_input", d_input, {layer.tokens, layer.hidden});
  if (d_route_weights)
    check_dense("d_route_weights", d_route_weights, DType::f32, batch.plan.route_row.shape());
  for (const Tensor& rows : {deltas.d_preactivations, deltas.activations}) {
    expect(!rows || rows.dtype() == batch.preactivations.dtype());
  }
  const Arena::Scope scope(context.workspace());
  if (deltas.d_out_by_row) layer.steps->gather(by_row(batch, deltas.d_out), deltas.d_out_by_row);
  layer.gather_input(!layer.saves_all() || (batch.lacks_low_rank && weights.gate_up.lora_a));
  layer.reduce_rank(routed_d_out(batch, deltas), transposed(weights.down), deltas.d_low_rank.down);
  if (batch.lacks_low_rank) layer.fill_gate_up_low_rank();

  const bool passes_activation = deltas.d_preactivations || d_input || d_route_weights;
  if (passes_activation) {
    check_rows("d_preactivations", deltas.d_preactivations,
               {layer.rows, layer.sides * layer.width});
    layer.differentiate(deltas, d_route_weights);
    if (d_route_weights && weights.down_bias)
      layer.differentiate_down_bias(routed_d_out(batch, deltas), d_route_weights);
  } else if (deltas.activations) {
    layer.steps->restore_activations(deltas.activations);
  }
  if (batch.lacks_low_rank) layer.fill_down_low_rank(deltas.activations);
  if (!passes_activation) return;
  layer.reduce_rank({deltas.d_preactivations}, transposed(weights.gate_up),
                    deltas.d_low_rank.gate_up);
  if (d_input) layer.differentiate_input(deltas, d_input);
}

void experts_backward_weights(Context& context, const ExpertBatch& batch,
                              const ExpertDeltas& deltas, const ExpertWeights& gradients,
                              Write write) {
  projection_gradients(
      context, batch, {routed_d_out(batch, deltas), deltas.d_low_rank.down},
      {{deltas.activations}, batch.low_rank.down},
      [&] { return masked_activations(context, batch, deltas.activations); }, gradients.down,
      write);
  bias_gradient(context, batch.plan, batch.route_weights, routed_d_out(batch, deltas),
                gradients.down_bias, write);
  bias_gradient(context, batch.plan, {}, {deltas.d_preactivations}, gradients.gate_up_bias, write);
  const Arena::Scope scope(context.workspace());
  const Projection& gate_up = gradients.gate_up;
  RowSource input = by_row(batch, batch.input);
  // Permute the tokens once here, or each of the two GEMMs would make a copy of its own.
  if (copies_rows(batch) && gate_up.weight && gate_up.lora_a && batch.input.is_contiguous()) {
    input = {context.workspace().allocate("experts.tokens", batch.input.dtype(),
                                          {batch.plan.rows(), batch.input.size(1)})};
    gather_rows(context, batch.input, batch.plan.row_token, input.matrix);
  }
  projection_gradients(
      context, batch, {{deltas.d_preactivations}, deltas.d_low_rank.gate_up},
      {input, batch.low_rank.gate_up}, [&] { return masked_tokens(context, batch, input); },
      gate_up, write);
}

}  // namespace turnout
