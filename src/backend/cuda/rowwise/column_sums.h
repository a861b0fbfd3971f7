#pragma once

#include "backend/cuda/rowwise/packs.h"

namespace turnout::cuda {

/// Row y of `out` gets the sum over run y of the rows of terms · factors. Block x takes 64 columns.
struct SumColumnRuns {
  static constexpr int kThreads = 128, kBlocksPerSm = 12;
  static constexpr int kPacks = 8, kColumns = kPacks * kPackElements;
  static constexpr int kRowsAtOnce = kThreads / kPacks;

  struct Shared {
    float sums[kRowsAtOnce][kColumns];
  };

  Rows terms, factors, out;  // `factors` may be absent.
  Index rows, rows_per_run;
  bool accumulates;

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const int own_row = simt::thread() / kPacks, own = simt::thread() % kPacks * kPackElements;
    const Index left = Index{simt::block_x()} * kColumns, first = simt::block_y() * rows_per_run;
    const Index end = first + rows_per_run < rows ? first + rows_per_run : rows;
    Pack sum{};
    for (Index row = first + own_row; row < end && left + own < terms.width; row += kRowsAtOnce) {
      Pack term = terms.load(row, left + own);
      if (factors.data != nullptr) term = packs::times(term, factors.load(row, left + own));
      sum = packs::plus(sum, term);
    }
    TURNOUT_UNROLL
    for (int i = 0; i < kPackElements; ++i) shared.sums[own_row][own + i] = sum[i];
    simt::sync_block();

    const Index column = left + simt::thread();
    if (simt::thread() >= kColumns || column >= terms.width) return;
    float total = 0;
    TURNOUT_UNROLL
    for (const auto& sums : shared.sums) total += sums[simt::thread()];
    if (accumulates) total += out.get(simt::block_y(), column);
    out.set(simt::block_y(), column, total);
  }
};

}  // namespace turnout::cuda
