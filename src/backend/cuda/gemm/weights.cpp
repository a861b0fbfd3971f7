#include "backend/cuda/gemm/weights.h"

#include "backend/cuda/rowwise/host.h"

namespace turnout::cuda {

QuantizedPart part_of(const WeightView& weights, const QuantizedRows& part, Index first) {
  const NibbleLevels table = nibble_levels(weights.format().code);
  const auto [low, high] = std::bit_cast<std::array<std::uint64_t, 2>>(table.levels);
  return {.format = weights.format(),
          .low_levels = low,
          .high_levels = high,
          .unit = table.unit,
          .codes = pointer<std::uint8_t>(part.codes.slice(0, first, 1)),
          .scales = pointer<void>(part.scales.slice(0, first, 1)),
          .rows = static_cast<int>(part.rows()),
          .columns = static_cast<int>(weights.stored_shape()[2]),
          .scale_rows = static_cast<int>(part.scales.size(1)),
          .scale_columns = static_cast<int>(part.scales.size(2))};
}

Tensor matrices_of(Context& context, const WeightView& weights, Index first, Index count) {
  if (!weights.is_quantized()) return weights.dense().slice(0, first, count);
  const Index rows = weights.stored_shape()[1], columns = weights.stored_shape()[2];
  expect(count * rows < Index{1} << 31);
  const Tensor out =
      context.workspace().allocate("dequantised weights", weights.dtype(), {count * rows, columns});
  for (Index row = 0; const QuantizedRows& part : weights.parts()) {
    launch_each_cell(context, count * part.rows(), ceil_div(columns, kPackElements),
                     DequantizePack{part_of(weights, part, first),
                                    rows_of(out.slice(0, row, count * rows - row)), rows});
    row += part.rows();
  }
  const Tensor stack = out.reshaped({count, rows, columns});
  return weights.is_transposed() ? stack.transposed() : stack;
}

// Sixteen experts have enough tiles to fill the SMs.
Index experts_at_once(const WeightView& weights) {
  constexpr Index kMostExperts = 16, kMostBytes = Index{256} << 20;
  if (!weights.is_quantized()) return weights.size(0);
  const Index each = weights.size(1) * weights.size(2) * size_of(weights.dtype());
  return std::clamp<Index>(kMostBytes / each, 1, kMostExperts);
}

}  // namespace turnout::cuda
