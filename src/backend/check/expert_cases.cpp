#include "backend/check/cases.h"
#include "ops/experts.h"
#include "ops/permute.h"
#include "ops/route_pieces.h"

namespace turnout::check {
namespace {

// Draws [tokens, top_k] distinct experts. With `has_gaps`, some routes are -1, and none goes to the
// last expert.
Tensor chosen_experts(Trial& trial, const Shape& shape, Index experts, bool has_gaps) {
  const Index top_k = shape[1], used = has_gaps && experts > top_k ? experts - 1 : experts;
  const std::vector<Index> firsts = draw_integers(shape[0], used);
  std::vector<Index> chosen(shape.elements());
  for (Index route = 0; route < shape.elements(); ++route) {
    chosen[route] =
        has_gaps && route % 11 == 3 ? -1 : (firsts[route / top_k] + route % top_k) % used;
  }
  return trial.integers(chosen).reshaped(shape);
}

void plan_case(Trial& trial, const Sizes& sizes) {
  const Shape shape{sizes.tokens, sizes.router.top_k}, rows{shape.elements()};
  const Tensor chosen = chosen_experts(trial, shape, sizes.experts, false);
  const RoutePlan plan{trial.output("offsets", DType::i64, {sizes.experts + 1}),
                       trial.output("row_token", DType::i64, rows),
                       trial.output("row_route", DType::i64, rows),
                       trial.output("route_row", DType::i64, shape)};
  trial.run([&] { plan_routes(trial.context(), chosen, plan); });
}

void gather_case(Trial& trial, const Sizes& sizes) {
  const Index rows = sizes.tokens * sizes.router.top_k;
  const Tensor input = trial.input(sizes.precision, {sizes.tokens, sizes.hidden});
  const Tensor picks = trial.integers(draw_integers(rows, sizes.tokens));
  const Tensor out = trial.output("out", sizes.precision, {rows, sizes.hidden});
  trial.run([&] { gather_rows(trial.context(), input, picks, out); });
}

void sum_rows_case(Trial& trial, const Sizes& sizes, Write write) {
  const Shape shape{sizes.tokens, sizes.router.top_k};
  const Tensor rows = trial.input(sizes.precision, {shape.elements(), sizes.hidden});
  const Tensor picks = chosen_experts(trial, shape, shape.elements(), true);
  const Tensor out = trial.output("out", write == Write::accumulate ? DType::f32 : sizes.precision,
                                  {sizes.tokens, sizes.hidden}, {1}, write);
  trial.run([&] { sum_rows(trial.context(), rows, picks, out, write); });
}

// Each expert has a copy, which takes two thirds of its routes.
void place_routes_case(Trial& trial, const Sizes& sizes) {
  const Tensor chosen =
      chosen_experts(trial, {sizes.tokens, sizes.router.top_k}, sizes.experts, true);
  std::vector<Index> table;
  for (Index expert = 0; expert < sizes.experts; ++expert) {
    const Index start = expert * kTickets;
    table.insert(table.end(), {start, expert, start + kTickets / 3, sizes.experts + expert});
  }
  const Tensor pieces = trial.integers(table).reshaped({2 * sizes.experts, 2});
  const Tensor places = trial.output("places", DType::i64, chosen.shape());
  trial.run([&] { place_routes(trial.context(), chosen, pieces, Index{1} << 33, places); });
}

void destinations_case(Trial& trial, const Sizes& sizes, bool to_all) {
  const Index ranks = largest_divisor(sizes.experts, 8), top_k = sizes.router.top_k;
  const Tensor chosen = chosen_experts(trial, {sizes.tokens, top_k}, sizes.experts, true);
  const Tensor destinations = trial.output("destinations", DType::i64,
                                           {sizes.tokens, to_all ? ranks : std::min(ranks, top_k)});
  const Tensor counts = trial.output("counts", DType::i64, {ranks, 2});
  trial.run([&] {
    find_destinations(trial.context(), chosen, sizes.experts / ranks, to_all, destinations, counts);
  });
}

void keep_routes_case(Trial& trial, const Sizes& sizes) {
  const Tensor given =
      chosen_experts(trial, {sizes.tokens, sizes.router.top_k}, sizes.experts, true);
  const Tensor chosen = trial.output("chosen", DType::i64, given.shape());
  if (!trial.context().is_dry_run()) trial.context().backend().stream().copy(given, chosen);
  trial.run([&] { keep_own_routes(trial.context(), chosen, 1, sizes.experts / 2); });
}

DropoutMask mask_of(Trial& trial, Index tokens) {
  return {{1, 2, "check"}, 0.25, trial.integers(draw_integers(tokens, Index{1} << 40))};
}

void mask_case(Trial& trial, const Sizes& sizes, Write write) {
  const Shape shape{sizes.tokens, sizes.hidden};
  DropoutMask mask = mask_of(trial, sizes.tokens);
  const Tensor input = trial.input(sizes.precision, shape);
  const bool adds = write == Write::accumulate;
  if (!adds) mask.row_token = trial.integers(draw_integers(sizes.tokens, sizes.tokens));
  const Tensor out = trial.output("out", adds ? DType::f32 : sizes.precision, shape, {}, write);
  trial.run([&] { apply_mask(trial.context(), mask, input, out, write); });
}

// `few_rows` also saves no pre-activations, so its backward pass recomputes them. `dropout` has
// many rows, and masks the adapters' inputs.
enum class Load : std::uint8_t { many_rows, few_rows, dense, dropout };

// The weights and the batch of an expert layer, with its routes planned.
struct ExpertLayer {
  ExpertLayer(Trial& trial, const Sizes& sizes, Load load)
      : hidden(load == Load::few_rows ? sizes.hidden : sizes.short_hidden),
        width(sizes.expert_width),
        rank(sizes.lora_rank),
        experts(sizes.is_real ? sizes.experts : std::min<Index>(sizes.experts, 3)),
        top_k(sizes.is_real ? sizes.router.top_k : std::min<Index>(experts, 2)),
        tokens(sizes.tokens) {
    if (load == Load::dense) experts = top_k = 1;
    if ((load == Load::many_rows || load == Load::dropout) && !sizes.is_real) tokens = 200;
    if (load == Load::few_rows && sizes.is_real) tokens = ceil_div(32 * experts, top_k);
    const Index rows = tokens * top_k;
    const auto projection = [&](Index out, Index in) -> Projection {
      const Tensor weight = trial.input(sizes.precision, {experts, out, in}, spread_for_depth(in));
      if (rank == 0) return {weight};
      return {weight, trial.input(sizes.precision, {experts, rank, in}, spread_for_depth(in)),
              trial.input(sizes.precision, {experts, out, rank}, spread_for_depth(rank)), 0.5F};
    };
    const Index both = sizes.activation.sides() * width;
    weights = {projection(both, hidden), projection(hidden, width)};
    if (sizes.has_expert_biases && load != Load::dense) {
      weights.gate_up_bias = trial.input(DType::f32, {experts, both});
      weights.down_bias = trial.input(DType::f32, {experts, hidden});
    }
    batch.activation = sizes.activation;
    batch.input = trial.input(sizes.precision, {tokens, hidden});
    batch.is_dense = load == Load::dense;
    batch.route_weights = trial.input(DType::f32, {tokens, top_k});
    batch.plan = {trial.scratch(DType::i64, {experts + 1}), trial.scratch(DType::i64, {rows}),
                  trial.scratch(DType::i64, {rows}), trial.scratch(DType::i64, {tokens, top_k})};
    batch.preactivations =
        trial.scratch(sizes.precision, {load == Load::few_rows ? 0 : rows, both});
    if (rank > 0) {
      batch.low_rank = {trial.scratch(sizes.precision, {rows, rank}),
                        trial.scratch(sizes.precision, {rows, rank})};
    }
    if (load == Load::dropout) batch.masks.gate_up = batch.masks.down = mask_of(trial, tokens);
    plan_routes(
        trial.context(),
        batch.is_dense ? Tensor() : chosen_experts(trial, {tokens, top_k}, experts, !sizes.is_real),
        batch.plan);
  }

  // The FLOPs of one pass through the weights, and of one through the adapters.
  double weight_flops() const {
    return gemm_flops(tokens * top_k, (batch.activation.sides() + 1) * width, hidden);
  }
  double adapter_flops() const { return gemm_flops(tokens * top_k, 3 * width + 2 * hidden, rank); }
  Slack slack() const { return {rank > 0 ? 6 : 4, hidden + tokens}; }

  Index hidden, width, rank, experts, top_k, tokens;
  ExpertWeights weights;
  ExpertBatch batch;
};

void experts_forward_case(Trial& trial, const Sizes& sizes, Load load) {
  const ExpertLayer layer(trial, sizes, load);
  const Tensor out = trial.output("out", sizes.precision, layer.batch.input.shape(), layer.slack());
  trial.run([&] { experts_forward(trial.context(), layer.weights, layer.batch, out); },
            {layer.weight_flops() + layer.adapter_flops()});
}

// If there are adapters, the weights are frozen.
void experts_backward_case(Trial& trial, const Sizes& sizes, Load load, Write write) {
  const ExpertLayer layer(trial, sizes, load);
  Context& context = trial.context();
  const Shape shape = layer.batch.input.shape();
  const Tensor d_out = trial.input(sizes.precision, shape, spread_for_depth(layer.tokens));
  const Tensor d_input = trial.output("d_input", sizes.precision, shape, layer.slack());
  const Tensor d_route_weights =
      trial.output("d_route_weights", DType::f32, layer.batch.route_weights.shape(), layer.slack());
  const auto gradients_of = [&](const std::string& name, const Projection& of) -> Projection {
    const auto like = [&](const char* part, const Tensor& tensor) {
      return trial.output(name + part, DType::f32, tensor.shape(), layer.slack(), write);
    };
    if (layer.rank == 0) return {like("", of.weight.dense())};
    return {{}, like(".lora_a", of.lora_a), like(".lora_b", of.lora_b)};
  };
  const auto bias_gradient = [&](std::string_view name, const Tensor& bias) {
    return bias ? trial.output(name, DType::f32, bias.shape(), layer.slack(), write) : bias;
  };
  const ExpertWeights gradients{gradients_of("d_gate_up", layer.weights.gate_up),
                                gradients_of("d_down", layer.weights.down),
                                bias_gradient("d_gate_up_bias", layer.weights.gate_up_bias),
                                bias_gradient("d_down_bias", layer.weights.down_bias)};
  experts_forward(context, layer.weights, layer.batch, trial.scratch(sizes.precision, shape));
  trial.run(
      [&] {
        const Arena::Scope scope(context.workspace());
        const auto deltas = ExpertDeltas::allocate(context.workspace(), layer.batch, d_out, {});
        experts_backward_input(context, layer.weights, layer.batch, deltas, d_input,
                               d_route_weights);
        experts_backward_weights(context, layer.batch, deltas, gradients, write);
      },
      {layer.weight_flops() * (layer.rank > 0 ? 1 : 2) + 2 * layer.adapter_flops()});
}

}  // namespace

void add_expert_cases(const KernelUse& use, Cases& cases) {
  cases.add("gather_rows", gather_case);
  if (use.has_lora_dropout) cases.add_both_writes("apply_mask", mask_case);
  if (use.experts > 0) {
    cases.add("plan_routes", plan_case);
    cases.add_both_writes("sum_rows", sum_rows_case);
    cases.add("experts_forward", experts_forward_case, Load::many_rows);
    cases.add("experts_forward.few_rows", experts_forward_case, Load::few_rows);
  }
  cases.add("experts_forward.dense", experts_forward_case, Load::dense);
  if (use.experts > 0 && use.exchanges_tokens) {
    cases.add("find_destinations", destinations_case, false);
    cases.add("find_destinations.to_all", destinations_case, true);
    cases.add("keep_own_routes", keep_routes_case);
    if (use.trains) cases.add("place_routes", place_routes_case);
  }
  if (!use.trains) return;
  cases.add_both_writes("experts_backward.dense", experts_backward_case, Load::dense);
  if (use.experts == 0) return;
  cases.add_both_writes("experts_backward", experts_backward_case, Load::many_rows);
  cases.add("experts_backward.few_rows", experts_backward_case, Load::few_rows, Write::overwrite);
  if (!use.has_lora_dropout) return;
  cases.add("experts_forward.dropout", experts_forward_case, Load::dropout);
  cases.add("experts_backward.dropout", experts_backward_case, Load::dropout, Write::overwrite);
}

}  // namespace turnout::check
