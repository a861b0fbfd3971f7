#include <numeric>

#include "backend/check/cases.h"
#include "ops/gemm.h"
#include "ops/linear.h"

namespace turnout::check {
namespace {

// A router has f32 weights and logits. A shared expert's gate has one column, so it takes the
// fallback GEMM even in a run whose other widths suit cuBLASLt.
enum class Layer : std::uint8_t { usual, router, narrow };

// A linear layer from the hidden width.
struct LinearLayer {
  LinearLayer(const Sizes& sizes, Layer layer)
      : dtype(layer == Layer::router ? DType::f32 : sizes.precision),
        width(layer == Layer::usual    ? sizes.heads * sizes.head_dim
              : layer == Layer::router ? sizes.experts
                                       : 1),
        rank(layer == Layer::usual ? sizes.lora_rank : 0) {}

  DType dtype;
  Index width, rank;
};

enum class Pass : std::uint8_t { forward, forward_with_bias, input_gradient };

// What accumulates is the f32 residual stream, or its gradient.
void project_case(Trial& trial, const Sizes& sizes, Layer layer, Pass pass, Write write) {
  const auto [dtype, width, rank] = LinearLayer(sizes, layer);
  const bool is_back = pass == Pass::input_gradient;
  const Index rows = sizes.tokens, n = is_back ? sizes.hidden : width;
  const Index k = is_back ? width : sizes.hidden;
  Projection projection{trial.input(dtype, {1, width, sizes.hidden}, spread_for_depth(k))};
  Tensor low_rank;
  if (rank > 0) {
    projection.lora_a =
        trial.input(dtype, {1, rank, sizes.hidden}, spread_for_depth(is_back ? rank : k));
    projection.lora_b = trial.input(dtype, {1, width, rank}, spread_for_depth(is_back ? k : rank));
    projection.lora_scale = 0.5F;
    low_rank = trial.output("low_rank", dtype, {rows, rank}, {1, k});
  }
  if (is_back) projection = transposed(projection);
  const Tensor input = trial.input(is_back ? dtype : sizes.precision, {rows, k});
  const Tensor bias = pass == Pass::forward_with_bias ? trial.input(DType::f32, {n}) : Tensor();
  const DType out_type = write == Write::accumulate ? DType::f32
                         : is_back                  ? sizes.precision
                                                    : dtype;
  const int roundings = (out_type == DType::bf16 ? 1 : 0) + (rank > 0 ? 2 : 0);
  const Tensor out = trial.output("out", out_type, {rows, n}, {roundings, k}, write);
  trial.run([&] { project(trial.context(), projection, bias, input, low_rank, out, write); },
            {gemm_flops(rows, n, k) + gemm_flops(rows, n + k, rank)});
}

// A router's gradient has few tiles and a long sum, which kernels cut into parts.
void weight_gradient_case(Trial& trial, const Sizes& sizes, Layer layer, Write write) {
  const auto [dtype, width, rank] = LinearLayer(sizes, layer);
  const bool is_router = layer == Layer::router;
  const Index rows = is_router ? std::max<Index>(sizes.tokens, 1100) : sizes.tokens;
  const Index m = rank > 0 ? rank : width, n = is_router ? sizes.short_hidden : sizes.hidden;
  const Tensor d_out = trial.input(dtype, {rows, m}, spread_for_depth(rows));
  const Tensor input = trial.input(sizes.precision, {rows, n});
  const Tensor out = trial.output("d_weight", DType::f32, {m, n}, {0, rows}, write);
  trial.run([&] { matmul(trial.context(), d_out.transposed(), input, out, write); },
            {gemm_flops(m, n, rows)});
}

// The groups of an expert layer's first GEMM, out [rows, n] = input [rows, k] · weightsᵀ.
// gemm/instances.h takes one kernel for up to 64 or 128 rows in an average group, and for narrow
// outputs, and another for the rest. So that both run, the small sizes are not the model's: they
// pass the edge of the widest cluster, 512, and that of a narrow tile, 128.
struct Groups {
  Groups(const Sizes& sizes, bool has_many_rows) {
    const bool has_instances = sizes.precision == DType::bf16;
    n = sizes.is_real || !has_instances ? 2 * sizes.expert_width : 520;
    k = sizes.is_real || !has_instances ? sizes.short_hidden : 136;
    std::vector<Index> counts =
        has_many_rows ? std::vector<Index>{263, 0, 121} : std::vector<Index>{0, 1, 70, 9};
    if (sizes.is_real) {
      counts.assign(sizes.experts, 0);
      const Index routes = has_many_rows ? sizes.tokens * sizes.gate.top_k : 32 * sizes.experts;
      for (const Index group : draw_integers(routes, sizes.experts)) ++counts[group];
    }
    count = std::ssize(counts);
    offsets.resize(count + 1);
    std::partial_sum(counts.begin(), counts.end(), offsets.begin() + 1);
    rows = offsets.back() + 5;  // Some belong to no group.
  }

  Cost cost() const { return {gemm_flops(offsets.back(), n, k)}; }

  std::vector<Index> offsets;
  Index count, rows, n, k;
};

void grouped_case(Trial& trial, const Sizes& sizes, bool is_back, bool has_many_rows) {
  const Groups groups(sizes, has_many_rows);
  const Index n = is_back ? groups.k : groups.n, k = is_back ? groups.n : groups.k;
  const Tensor weights =
      trial.input(sizes.precision, {groups.count, groups.n, groups.k}, spread_for_depth(k));
  const Tensor input = trial.input(sizes.precision, {groups.rows, k});
  const Tensor offsets = trial.integers(groups.offsets);
  const Tensor out = trial.output("out", sizes.precision, {groups.rows, n}, {1, k});
  const auto gemm = is_back ? grouped_input_gradient : grouped_forward;
  trial.run([&] { gemm(trial.context(), input, weights, offsets, out); }, groups.cost());
}

void grouped_gradient_case(Trial& trial, const Sizes& sizes, DType dtype, Write write) {
  const Groups groups(sizes, sizes.is_real || write == Write::overwrite);
  const Tensor d_out = trial.input(sizes.precision, {groups.rows, groups.n},
                                   spread_for_depth(groups.rows / groups.count + 1));
  const Tensor input = trial.input(sizes.precision, {groups.rows, groups.k});
  const Tensor offsets = trial.integers(groups.offsets);
  const Tensor out = trial.output("d_weights", dtype, {groups.count, groups.n, groups.k},
                                  {dtype == DType::bf16 ? 1 : 0, groups.rows}, write);
  trial.run(
      [&] { grouped_weight_gradient(trial.context(), {d_out}, {input}, offsets, out, write); },
      groups.cost());
}

}  // namespace

void add_gemm_cases(const KernelUse& use, Cases& cases) {
  cases.add_both_writes("project", project_case, Layer::usual, Pass::forward);
  cases.add("project.bias", project_case, Layer::usual, Pass::forward_with_bias, Write::overwrite);
  cases.add("project.narrow", project_case, Layer::narrow, Pass::forward, Write::overwrite);
  if (use.trains) {
    cases.add_both_writes("project.narrow.input_gradient", project_case, Layer::narrow,
                          Pass::input_gradient);
    cases.add_both_writes("matmul.narrow.weight_gradient", weight_gradient_case, Layer::narrow);
    cases.add_both_writes("project.input_gradient", project_case, Layer::usual,
                          Pass::input_gradient);
    cases.add_both_writes("matmul.weight_gradient", weight_gradient_case, Layer::usual);
  }
  if (use.experts == 0) return;
  cases.add("project.router", project_case, Layer::router, Pass::forward, Write::overwrite);
  cases.add("grouped_forward", grouped_case, false, true);
  cases.add("grouped_forward.few_rows", grouped_case, false, false);
  if (!use.trains) return;
  cases.add_both_writes("project.router.input_gradient", project_case, Layer::router,
                        Pass::input_gradient);
  cases.add_both_writes("matmul.router.weight_gradient", weight_gradient_case, Layer::router);
  cases.add("grouped_input_gradient", grouped_case, true, true);
  cases.add("grouped_input_gradient.few_rows", grouped_case, true, false);
  cases.add_both_writes("grouped_weight_gradient", grouped_gradient_case, DType::f32);
  if (use.precision == DType::f32) return;
  cases.add_both_writes("grouped_weight_gradient.bf16", grouped_gradient_case, DType::bf16);
}

}  // namespace turnout::check
