#pragma once

#include "backend/cuda/simt.h"

// Reductions in a fixed order. Every thread gets the same bits.

namespace turnout::cuda {

struct Sum {
  template <class T>
  TURNOUT_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

/// Ignores NaN, as fmaxf does.
struct Maximum {
  TURNOUT_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// All-reduces over each aligned group of `kLanes` lanes.
template <int kLanes = simt::kWarp, class T, class Operation>
TURNOUT_DEVICE T reduce_warp(T value, Operation operation) {
  TURNOUT_UNROLL
  for (int mask = kLanes / 2; mask > 0; mask /= 2) {
    value = operation(value, simt::shuffle_xor(value, mask));
  }
  return value;
}

/// All-reduces over the block. `partials` is shared memory with an entry for each warp, and is free
/// again on return.
template <class T, int kWarps, class Operation>
TURNOUT_DEVICE T reduce_block(T value, T (&partials)[kWarps], Operation operation) {
  value = reduce_warp(value, operation);
  if (simt::lane() == 0) partials[simt::warp()] = value;
  simt::sync_block();
  T total = partials[0];
  TURNOUT_UNROLL
  for (int warp = 1; warp < kWarps; ++warp) total = operation(total, partials[warp]);
  simt::sync_block();
  return total;
}

}  // namespace turnout::cuda
