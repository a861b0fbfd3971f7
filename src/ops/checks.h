#pragma once

#include <string_view>

#include "ops/linear.h"

// Argument checks shared by the operations. Each compares a tensor with the shape that it should
// have, and throws an InputError that names the argument.

namespace turnout {

/// Requires f32 or bf16, with a contiguous last axis.
void check_rows(std::string_view name, const Tensor& tensor, const Shape& shape);
/// Requires a GEMM operand: f32 or bf16, with either of the last two axes contiguous.
void check_operand(std::string_view name, const Tensor& tensor, const Shape& shape);
/// Requires a contiguous tensor of exactly this type.
void check_dense(std::string_view name, const Tensor& tensor, DType dtype, const Shape& shape);
/// Requires a contiguous tensor of f32 or bf16.
void check_dense_floats(std::string_view name, const Tensor& tensor, const Shape& shape);
void check_rank(std::string_view name, const Tensor& tensor, int rank);

/// Requires a weight of `shape` [experts, out, in], and with an adapter, `low_rank` [rows, rank].
void check_projection(std::string_view name, const Projection& projection, const Shape& shape,
                      const Tensor& low_rank, Index rows);
/// Checks the shape and type of group offsets, but not their values. Returns the number of groups.
Index check_offsets(const Tensor& offsets);
/// Requires offsets in host memory to start at 0, never fall, and end within `rows`.
void check_offset_values(std::string_view name, const Tensor& offsets, Index rows);

}  // namespace turnout
