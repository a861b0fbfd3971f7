#pragma once

#include <optional>

#include "backend/cuda/gemm/plain_gemm.h"
#include "backend/cuda/launch.h"

// Tensors as the GEMMs take them.

namespace turnout::cuda {

/// The stride between rows, if a library can take this matrix or stack as it is stored: the rows
/// are contiguous, apart, and on boundaries of 16 bytes.
inline std::optional<Index> library_stride(const Tensor& tensor) {
  const int rows = tensor.ndim() - 2, columns = rows + 1;
  const Index width = tensor.size(columns);
  const Index stride = tensor.size(rows) > 1 ? tensor.stride(rows) : round_up(width, kPackElements);
  const bool is_contiguous = width == 1 || tensor.stride(columns) == 1;
  if (tensor.elements() == 0 || !is_contiguous || stride < width || !has_aligned_rows(tensor)) {
    return {};
  }
  return stride;
}

/// A tensor of shape [outer, k] or [groups, outer, k] as an operand of the fallback GEMM.
inline PlainOperand plain_operand(const Tensor& tensor) {
  const int outer = tensor.ndim() - 2;
  return {pointer<void>(tensor), outer > 0 ? tensor.stride(0) : 0, tensor.stride(outer),
          tensor.stride(outer + 1), tensor.dtype() == DType::bf16};
}

constexpr Index plain_tiles(Index size) { return ceil_div(size, PlainGemm::kTile); }

/// Takes workspace and frees it, to raise the recorded peak. Which path a GEMM takes depends on
/// addresses, which a dry run lacks, and on strides, which may follow the tokens. So each path
/// counts what the largest would take.
inline void count_in_workspace(Context& context, Index bytes) {
  const Arena::Scope scope(context.workspace());
  if (bytes > 0) take_workspace<char>(context, "library scratch", bytes);
}

}  // namespace turnout::cuda
