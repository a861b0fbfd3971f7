#include "kernels/checks.h"

#include "core/error.h"

namespace turnout {
namespace {

void check_shape(std::string_view name, const Tensor& tensor, const Shape& shape) {
  if (tensor.shape() != shape) {
    refuse("{} has shape {}, but the other arguments call for {}", name, tensor.shape().to_string(),
           shape.to_string());
  }
}

void check_floats(std::string_view name, const Tensor& tensor, const Shape& shape) {
  check_shape(name, tensor, shape);
  require(tensor.dtype() != DType::i64, "{} holds integers; it must be f32 or bf16", name);
}

bool is_unit_stride(const Tensor& tensor, int axis) {
  return tensor.stride(axis) == 1 || tensor.size(axis) == 1 || tensor.elements() == 0;
}

}  // namespace

void check_rows(std::string_view name, const Tensor& tensor, const Shape& shape) {
  check_floats(name, tensor, shape);
  require(is_unit_stride(tensor, tensor.rank() - 1), "{} must have a contiguous last axis", name);
}

void check_operand(std::string_view name, const Tensor& tensor, const Shape& shape) {
  check_floats(name, tensor, shape);
  require(is_unit_stride(tensor, tensor.rank() - 1) || is_unit_stride(tensor, tensor.rank() - 2),
          "{} must be contiguous along one of its last two axes", name);
}

void check_dense(std::string_view name, const Tensor& tensor, DType dtype, const Shape& shape) {
  check_shape(name, tensor, shape);
  require(tensor.dtype() == dtype, "{} is {}; it must be {}", name, name_of(tensor.dtype()),
          name_of(dtype));
  require(tensor.is_contiguous(), "{} must be contiguous", name);
}

void check_rank(std::string_view name, const Tensor& tensor, int rank) {
  require(tensor.rank() == rank, "{} has {} axes; it must have {}", name, tensor.rank(), rank);
}

}  // namespace turnout
