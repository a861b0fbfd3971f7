// The part of Parameters that holds matrices in low-bit formats.

#include <algorithm>

#include "nn/parameters.h"

namespace turnout {
namespace {

Index stored_size(const Parameter& matrix, const QuantLayout& layout, LogicalAxis upright) {
  const bool is_input = (upright == LogicalAxis::input) != layout.is_transposed;
  return matrix.size_of(is_input ? LogicalAxis::input : LogicalAxis::output);
}

}  // namespace

// One GEMM reads all the parts of a fused weight, so they are quantised alike or not at all.
void Parameters::quantize(const QuantizationSpec& quantization, Index mtp_layer) {
  const auto layout_of = [&](const Parameter* part) -> std::optional<QuantLayout> {
    if (part->is_f32 || !(part->is_frozen || quantization.is_inference)) return std::nullopt;
    const auto found = quantization.published.find(part->name);
    if (found != quantization.published.end()) return found->second;
    if (!quantization.experts || !is_expert_matrix(part->role) || part->node.layer >= mtp_layer)
      return std::nullopt;
    return QuantLayout{*quantization.experts};
  };
  const std::size_t declared = weights_.size();
  for (std::size_t i = 0; i < declared; ++i) {
    const std::vector<Parameter*> parts = weights_[i].parts;
    const auto layout = layout_of(parts.front());
    const auto is_alike = [&](const Parameter* part) { return layout_of(part) == layout; };
    if (!layout || !std::ranges::all_of(parts, is_alike)) continue;
    for (Parameter* part : parts) declare_codes_and_scales(*part, *layout);
  }
}

void Parameters::declare_codes_and_scales(Parameter& matrix, const QuantLayout& layout) {
  const QuantFormat& format = layout.format;
  const Index rows = stored_size(matrix, layout, LogicalAxis::output) / layout.parts;
  const Index columns = stored_size(matrix, layout, LogicalAxis::input);
  const auto declare_one = [&](Role role, DType type, Index height, Index width) {
    Parameter& own = codes_and_scales_.emplace_back(
        Parameter{static_cast<const ParameterSpec&>(matrix), matrix.node});
    const int last = matrix.shape.ndim() - 1;
    own.shape = matrix.shape.with(last - 1, height).with(last, width);
    own.role = role;
    own.code_type = type;
    own.is_frozen = true;
    own.encodes = &matrix;
    return add(matrix.node, {&own});
  };
  matrix.is_frozen = true;
  matrix.quantized = layout;
  for (Index part = 0; part < layout.parts; ++part) {
    matrix.quantized_parts.push_back(
        {declare_one(Role::codes, DType::u8, rows, format.row_bytes(columns)),
         declare_one(Role::block_scales, format.scale, ceil_div(rows, format.block_rows),
                     ceil_div(columns, format.block_columns))});
  }
}

// Codes that are mapped leave their room in the arena untouched, which then takes no memory.
void Parameters::allocate_addresses(Arena& arena, Parameter& matrix) const {
  for (QuantizedPart& part : matrix.quantized_parts) {
    const Weight& codes = weight(part.codes);
    if (!matrix.quantized.value().is_published || codes.is_gathered ||
        codes.value.device() != Device::cpu) {
      continue;
    }
    part.addresses = arena.allocate(matrix.name, DType::i64, {as_stack(codes.value).size(0)});
  }
}

WeightView Parameters::matrices(WeightId id, DType precision) const {
  const Weight& whole = weight(id);
  if (!whole.is_quantized()) return as_stack(whole.value);
  std::vector<QuantizedRows> rows;
  for (const Parameter* parameter : whole.parts) {
    for (const auto& [codes, scales, addresses] : parameter->quantized_parts)
      rows.push_back({as_stack(value(codes)), as_stack(value(scales)), addresses});
  }
  const Parameter& first = *whole.parts.front();
  const QuantLayout& layout = first.quantized.value();
  const WeightView stored(layout.format, std::move(rows),
                          stored_size(first, layout, LogicalAxis::input), precision);
  return layout.is_transposed ? stored.transposed() : stored;
}

}  // namespace turnout
