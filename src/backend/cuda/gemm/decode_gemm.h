#pragma once

#include "backend/cuda/gemm/dequantize.h"
#include "backend/cuda/gemm/plain_gemm.h"
#include "backend/cuda/reduce.h"

// The GEMM for decoding. A library chooses its order of summation by the number of rows, which
// would make a reply depend on its batch.

namespace turnout::cuda {

/// Stacked matrices of any strides, as DecodeGemm reads them.
struct StridedLines {
  PlainOperand operand;
  int depth;
  bool has_aligned_lines;

  TURNOUT_DEVICE Pack load(int group, int line, int k) const {
    const Index first = group * operand.group_stride + line * operand.outer_stride;
    char* data = const_cast<char*>(static_cast<const char*>(operand.data));
    const Rows all{data + (first << (operand.is_bf16 ? 1 : 2)), operand.k_stride, depth,
                   operand.is_bf16, true};
    if (has_aligned_lines) return all.load(0, k);
    Pack pack;
    TURNOUT_UNROLL
    for (int i = 0; i < kPackElements; ++i) pack[i] = k + i < depth ? all.get(k + i, 0) : 0;
    return pack;
  }
};

/// Quantised matrices, with their values rounded as other GEMMs see them.
struct QuantizedLines {
  QuantizedPart part;
  bool is_bf16, is_transposed;

  TURNOUT_DEVICE Pack load(int group, int line, int k) const {
    Pack pack = is_transposed ? part.load_down(group, k, line) : part.load(group, line, k);
    TURNOUT_UNROLL
    for (int i = 0; i < kPackElements; ++i)
      pack[i] = is_bf16 ? simt::widen_low(simt::round_pair(pack[i], 0)) : pack[i];
    return pack;
  }
};

/// out [m, n] = factor · input [m, k] · weights [group, n, k]ᵀ. A warp takes one column, and reads
/// its line of weights once for every kRows rows. The grid's y is the group.
template <class Lines>
struct DecodeGemm {
  static constexpr int kThreads = 128, kWarps = kThreads / simt::kWarp, kRows = 8;

  StridedLines input;
  Lines weights;
  Rows out;
  Index m;
  const Index* offsets;  // Validated. If null, there is one group, with all the rows.
  float factor;
  bool accumulates;

  TURNOUT_DEVICE void operator()() const {
    const int column = simt::block_x() * kWarps + simt::warp(), group = simt::block_y();
    if (column >= out.width) return;
    const int end = static_cast<int>(offsets != nullptr ? offsets[group + 1] : m);
    for (int row = offsets != nullptr ? static_cast<int>(offsets[group]) : 0; row < end;
         row += kRows) {
      float sums[kRows] = {};
      for (int k = simt::lane() * kPackElements; k < input.depth;
           k += simt::kWarp * kPackElements) {
        const Pack line = weights.load(group, column, k);
        TURNOUT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          if (row + r >= end) break;
          const Pack values = input.load(0, row + r, k);
          TURNOUT_UNROLL
          for (int i = 0; i < kPackElements; ++i) sums[r] = fmaf(values[i], line[i], sums[r]);
        }
      }
      TURNOUT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (row + r >= end) break;
        const float sum = reduce_warp(sums[r], Sum());
        if (simt::lane() == 0)
          out.set(row + r, column, fmaf(factor, sum, accumulates ? out.get(row + r, column) : 0));
      }
    }
  }
};

}  // namespace turnout::cuda
