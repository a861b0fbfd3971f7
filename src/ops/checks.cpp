#include "ops/checks.h"

#include "core/error.h"
#include "core/plural.h"

namespace turnout {
namespace {

void check_shape(std::string_view name, const Shape& given, const Shape& shape) {
  if (given != shape) {
    refuse("{} has shape {}, but the other arguments call for {}", name, given.to_string(),
           shape.to_string());
  }
}

void check_floats(std::string_view name, const Tensor& tensor, const Shape& shape) {
  check_shape(name, tensor.shape(), shape);
  require(tensor.dtype() == DType::f32 || tensor.dtype() == DType::bf16,
          "{} is {}; it must be f32 or bf16", name, name_of(tensor.dtype()));
}

bool is_unit_stride(const Tensor& tensor, int axis) {
  return tensor.stride(axis) == 1 || tensor.size(axis) == 1 || tensor.elements() == 0;
}

}  // namespace

void check_rows(std::string_view name, const Tensor& tensor, const Shape& shape) {
  check_floats(name, tensor, shape);
  require(is_unit_stride(tensor, tensor.ndim() - 1), "{} must have a contiguous last axis", name);
}

void check_operand(std::string_view name, const Tensor& tensor, const Shape& shape) {
  check_floats(name, tensor, shape);
  require(is_unit_stride(tensor, tensor.ndim() - 1) || is_unit_stride(tensor, tensor.ndim() - 2),
          "{} must be contiguous along one of its last two axes", name);
}

void check_dense(std::string_view name, const Tensor& tensor, DType dtype, const Shape& shape) {
  check_shape(name, tensor.shape(), shape);
  require(tensor.dtype() == dtype, "{} is {}; it must be {}", name, name_of(tensor.dtype()),
          name_of(dtype));
  require(tensor.is_contiguous(), "{} must be contiguous", name);
}

void check_dense_floats(std::string_view name, const Tensor& tensor, const Shape& shape) {
  check_floats(name, tensor, shape);
  check_dense(name, tensor, tensor.dtype(), shape);
}

void check_rank(std::string_view name, const Tensor& tensor, int rank) {
  if (tensor.ndim() == rank) return;
  refuse("{} has {}; it must have {}", name, plural(tensor.ndim(), "axis", "axes"), rank);
}

void check_projection(std::string_view name, const Projection& projection, const Shape& shape,
                      const Tensor& low_rank, Index rows) {
  const WeightView& weight = projection.weight;
  weight.is_quantized() ? check_shape(name, weight.shape(), shape)
                        : check_operand(name, weight.dense(), shape);
  if (!projection.lora_a && !projection.lora_b && !low_rank) return;
  const Index rank = projection.lora_a.size(1);
  check_operand(fmt::format("{}_lora.a", name), projection.lora_a, {shape[0], rank, shape[2]});
  check_operand(fmt::format("{}_lora.b", name), projection.lora_b, {shape[0], shape[1], rank});
  check_rows("low_rank", low_rank, {rows, rank});
}

Index check_offsets(const Tensor& offsets) {
  require(offsets.ndim() == 1 && offsets.size(0) > 0,
          "offsets must be a vector with one more entry than there are groups");
  check_dense("offsets", offsets, DType::i64, offsets.shape());
  return offsets.size(0) - 1;
}

void check_offset_values(std::string_view name, const Tensor& offsets, Index rows) {
  const Index groups = check_offsets(offsets);
  const auto* values = offsets.data<Index>();
  require(values[0] == 0, "offsets must start at 0, not {}", values[0]);
  for (Index group = 0; group < groups; ++group) {
    require(values[group + 1] >= values[group],
            "{} fall from {} to {} at group {}; give running totals, not sizes", name,
            values[group], values[group + 1], group);
  }
  if (values[groups] > rows) {
    refuse("{} end at {}, but there {} only {}", name, values[groups], rows == 1 ? "is" : "are",
           plural(rows, "row"));
  }
}

}  // namespace turnout
