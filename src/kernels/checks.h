#pragma once

#include <string_view>

#include "core/tensor.h"

// Argument checks shared by the kernels. Each throws an InputError that names the argument.

namespace turnout {

/// f32 or bf16, with a contiguous last axis.
void check_rows(std::string_view name, const Tensor& tensor, const Shape& shape);
/// f32 or bf16, with either of the last two axes contiguous.
void check_operand(std::string_view name, const Tensor& tensor, const Shape& shape);
/// Contiguous, and of exactly this type.
void check_dense(std::string_view name, const Tensor& tensor, DType dtype, const Shape& shape);
void check_rank(std::string_view name, const Tensor& tensor, int rank);

}  // namespace turnout
