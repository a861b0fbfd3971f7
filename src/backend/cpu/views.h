#pragma once

#include <cstring>

#include "backend/cpu/simd/simd.h"
#include "core/tensor.h"

// Tensors as the SIMD loops see them.

namespace turnout::cpu {

inline Row row_of(const Tensor& tensor, Index row) { return {tensor.row(row), tensor.dtype()}; }

inline void clear(Row row, Index n) { std::memset(row.data, 0, n * (row.is_bf16 ? 2 : 4)); }

inline void prefetch(Row row, Index n) {
  for (Index at = 0; at < n; at += row.is_bf16 ? 32 : 16) __builtin_prefetch((row + at).data);
}

/// Prefetches a later row of each tensor. It is for loops that do little with each row, because the
/// hardware prefetcher is slow to follow several tensors at once.
template <class... Tensors>
void prefetch_after(Index row, Index n, const Tensors&... tensors) {
  constexpr Index kAhead = 2;
  ((row + kAhead < tensors.size(0) ? prefetch(row_of(tensors, row + kAhead), n) : void()), ...);
}

inline bool is_bf16(const Tensor& tensor) { return tensor.dtype() == DType::bf16; }

/// A matrix as an operand indexed by (outer, depth). Of a tensor with three axes, it takes the
/// matrix at `group`. `row_picks` needs contiguous rows.
inline Operand operand_of(const Tensor& tensor, Index group = 0, const Index* row_picks = nullptr) {
  const int outer = tensor.ndim() - 2;
  const bool along_depth = tensor.stride(outer + 1) == 1 || tensor.size(outer + 1) == 1;
  return {row_of(tensor, group), tensor.stride(along_depth ? outer : outer + 1), along_depth,
          row_picks};
}

}  // namespace turnout::cpu
