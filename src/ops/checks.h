#pragma once

#include <string_view>

#include "ops/linear.h"

// Argument checks shared by the operations. Each throws an InputError that names the argument.

namespace turnout {

/// f32 or bf16, with a contiguous last axis.
void check_rows(std::string_view name, const Tensor& tensor, const Shape& shape);
/// f32 or bf16, with either of the last two axes contiguous.
void check_operand(std::string_view name, const Tensor& tensor, const Shape& shape);
/// Contiguous, and of exactly this type.
void check_dense(std::string_view name, const Tensor& tensor, DType dtype, const Shape& shape);
/// f32 or bf16, and contiguous.
void check_dense_floats(std::string_view name, const Tensor& tensor, const Shape& shape);
void check_rank(std::string_view name, const Tensor& tensor, int rank);

/// A projection from `in` to `out`, and the rows that pass through its adapter.
void check_projection(std::string_view name, const Projection& projection, const Shape& shape,
                      const Tensor& low_rank, Index rows);
/// Not their values. Returns the number of groups.
Index check_offsets(const Tensor& offsets);
/// Of offsets in the host's memory.
void check_offset_values(std::string_view name, const Tensor& offsets, Index rows);

}  // namespace turnout
