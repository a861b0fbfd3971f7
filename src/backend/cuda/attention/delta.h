#pragma once

#include "backend/cuda/attention/problem.h"
#include "backend/cuda/reduce.h"

namespace turnout::cuda::flash {

/// delta = Σ d_out · out for each query, which is the mean of dP under P. The grid's y is the head.
struct Delta {
  static constexpr int kThreads = 128, kLanesPerRow = 8, kRows = kThreads / kLanesPerRow;

  Heads out, d_out;
  PerQuery delta;

  TURNOUT_DEVICE void operator()() const {
    const int head = simt::block_y(), part = simt::thread() % kLanesPerRow;
    const int token = simt::block_x() * kRows + simt::thread() / kLanesPerRow;
    const Index width = token < delta.tokens ? out.first.width : 0;
    float sum = 0;
    for (int column = part * kPackElements; column < width;
         column += kLanesPerRow * kPackElements) {
      const Pack a = out.of(head, token).load(0, column), b = d_out.of(head, token).load(0, column);
      TURNOUT_UNROLL
      for (int i = 0; i < kPackElements; ++i) sum += a[i] * b[i];
    }
    sum = reduce_warp<kLanesPerRow>(sum, Sum{});
    if (part == 0 && token < delta.tokens) *delta.of(head, token) = sum;
  }
};

}  // namespace turnout::cuda::flash
