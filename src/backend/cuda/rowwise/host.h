#pragma once

#include "backend/cuda/kernels.h"
#include "backend/cuda/rowwise/heads.h"

// What the host sides of this folder's kernels share.

namespace turnout::cuda {

inline StridedHeads strided_heads_of(const Tensor& tensor) {
  if (tensor.ndim() < 3) return {rows_of(tensor)};
  return {{pointer<char>(tensor), tensor.stride(0), tensor.size(2), tensor.dtype() == DType::bf16,
           has_aligned_rows(tensor)},
          tensor.stride(1)};
}

template <class Step>
void launch_each_cell(const Context& context, Index rows, Index cells, const Step& step) {
  constexpr Index kCellsPerBlock = 512;
  if (cells == 0) return;
  expect(cells < Index{1} << 30);
  const Index rows_per_block = std::max<Index>(kCellsPerBlock / cells, 1);
  launch(context, {ceil_div(rows, rows_per_block)},
         ForEachCell<Step>{step, rows, static_cast<int>(cells), static_cast<int>(rows_per_block)});
}

/// `sums` [width] gets the sum over the rows of `terms`, each times `factors` unless that is
/// absent.
void sum_column_products(Context& context, const Tensor& terms, const Tensor& factors,
                         const Tensor& sums, Write write);

/// The fewest elements to pass over so that all these contiguous tensors of one size go on from a
/// boundary of 16 bytes, or -1 if no number does that. Absent tensors are left out.
inline Index elements_before_boundary(std::initializer_list<Tensor> tensors) {
  for (Index lead = 0; lead < kPackElements; ++lead) {
    const auto is_aligned = [lead](const Tensor& tensor) {
      const auto start = reinterpret_cast<std::intptr_t>(tensor.data());
      return !tensor || (start + lead * size_of(tensor.dtype())) % kPackBytes == 0;
    };
    if (std::ranges::all_of(tensors, is_aligned)) return lead;
  }
  return -1;
}

}  // namespace turnout::cuda
