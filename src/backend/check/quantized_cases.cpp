#include "backend/check/cases.h"
#include "ops/experts.h"

namespace turnout::check {

WeightView quantized_weights(Trial& trial, const Sizes& sizes, const QuantFormat& format,
                             const Shape& shape) {
  const Index experts = shape[0], rows = shape[1] / 2, columns = shape[2];
  const float largest = std::abs(value_of_code(format.code, format.has_nibbles() ? 15 : 0x7e));
  const float scale = spread_for_depth(columns).deviation / largest;
  const auto bytes = [&](const Shape& sizes_of_all, Index lowest, Index count) {
    // A prime period keeps rows different, and drawing short.
    const std::vector<Index> drawn = draw_integers(4099, count);
    std::vector<std::uint8_t> values(trial.context().is_dry_run() ? 0 : sizes_of_all.elements());
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto value = static_cast<std::uint8_t>(lowest + drawn[i % drawn.size()]);
      values[i] = format.code == CodeType::e4m3 && (value & 0x7f) == 0x7f ? 1 : value;
    }
    return trial.input({values.data(), DType::u8, sizes_of_all});
  };
  const Shape blocks{experts, ceil_div(rows, format.block_rows),
                     ceil_div(columns, format.block_columns)};
  std::vector<QuantizedRows> parts;
  for (const Index part : {0, 1}) {
    parts.push_back({bytes({experts, rows, format.row_bytes(columns)}, part, 255),
                     format.scale == DType::u8
                         ? bytes(blocks, 126 + std::ilogb(scale), 3)
                         : trial.input(format.scale, blocks, {scale / 4, scale})});
  }
  return {format, std::move(parts), columns, sizes.precision};
}

namespace {

void quantized_project_case(Trial& trial, const Sizes& sizes, QuantFormat format, bool is_back) {
  WeightView weights =
      quantized_weights(trial, sizes, format, {1, 2 * sizes.expert_width, sizes.short_hidden});
  if (is_back) weights = weights.transposed();
  const Index n = weights.size(1), k = weights.size(2);
  const Tensor input = trial.input(sizes.precision, {sizes.tokens, k});
  const Tensor out = trial.output("out", DType::f32, {sizes.tokens, n}, {0, k});
  trial.run([&] { project(trial.context(), {weights}, {}, input, {}, out, Write::overwrite); },
            {gemm_flops(sizes.tokens, n, k)});
}

// There are more experts than a GPU dequantises at once.
void quantized_experts_case(Trial& trial, const Sizes& sizes, QuantFormat format) {
  const Index experts = sizes.is_real ? sizes.experts : 18;
  const Index top_k = sizes.is_real ? sizes.router.top_k : 1, rows = sizes.tokens * top_k;
  const Index hidden = sizes.is_real ? sizes.hidden : 72;
  const Index width = sizes.is_real ? sizes.expert_width : 40;
  const ExpertWeights weights{
      {quantized_weights(trial, sizes, format, {experts, 2 * width, hidden})},
      {quantized_weights(trial, sizes, format, {experts, hidden, width})}};
  const ExpertBatch batch{
      .input = trial.input(sizes.precision, {sizes.tokens, hidden}),
      .route_weights = trial.input(DType::f32, {sizes.tokens, top_k}),
      .plan = {trial.scratch(DType::i64, {experts + 1}), trial.scratch(DType::i64, {rows}),
               trial.scratch(DType::i64, {rows}), trial.scratch(DType::i64, {sizes.tokens, top_k})},
      .activation = {},
      .preactivations = trial.scratch(sizes.precision, {rows, 2 * width})};
  const Tensor chosen = trial.integers(draw_integers(rows, experts));
  plan_routes(trial.context(), chosen.reshaped({sizes.tokens, top_k}), batch.plan);
  const Tensor out = trial.output("out", sizes.precision, batch.input.shape(), {4, hidden});
  trial.run([&] { experts_forward(trial.context(), weights, batch, out); },
            {gemm_flops(rows, 3 * width, hidden)});
}

}  // namespace

void add_quantized_cases(const KernelUse& use, Cases& cases) {
  for (const QuantFormat& format : use.quant_formats) {
    const std::string suffix = "." + std::string(name_of(format));
    cases.add("project" + suffix, quantized_project_case, format, false);
    if (use.trains)
      cases.add("project.input_gradient" + suffix, quantized_project_case, format, true);
    if (use.experts > 0) cases.add("experts_forward" + suffix, quantized_experts_case, format);
  }
}

}  // namespace turnout::check
