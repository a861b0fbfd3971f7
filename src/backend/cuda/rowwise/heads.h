#pragma once

#include "backend/cuda/views.h"

namespace turnout::cuda {

/// [tokens, heads, width] with any strides but the last. A matrix has one head.
struct StridedHeads {
  Rows first;  // The first head of each token. It is aligned only if all heads are.
  Index head_stride = 0;

  TURNOUT_DEVICE Rows operator[](int head) const {
    Rows rows = first;
    rows.data = first.address(0, head * head_stride);
    return rows;
  }
};

/// The kernel that runs `step(row, cell)` for each cell of each row. A block takes whole rows, so
/// that it finds them with a division of 32 bits.
template <class Step>
struct ForEachCell {
  static constexpr int kThreads = 128;

  Step step;
  Index rows;
  int cells, rows_per_block;

  TURNOUT_DEVICE void operator()() const {
    const Index first = Index{simt::block_x()} * rows_per_block;
    const int own = rows - first < rows_per_block ? static_cast<int>(rows - first) : rows_per_block;
    for (int i = simt::thread(); i < own * cells; i += kThreads) step(first + i / cells, i % cells);
  }
};

}  // namespace turnout::cuda
