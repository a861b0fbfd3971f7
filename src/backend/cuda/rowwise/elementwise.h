#pragma once

#include "backend/cuda/rowwise/heads.h"

namespace turnout::cuda {

/// out = factor · input, or that plus out, for one row. An index is a pack.
struct ScalePack {
  Rows input, out;
  float factor;
  bool accumulates;

  TURNOUT_DEVICE void operator()(Index i) const {
    Pack pack = input.load(0, i * kPackElements);
    TURNOUT_UNROLL
    for (float& value : pack.values) value *= factor;
    out.write(0, i * kPackElements, pack, accumulates);
  }
};

struct FillPack {
  Rows out;
  float value;

  TURNOUT_DEVICE void operator()(Index i) const {
    out.store(0, i * kPackElements, {{value, value, value, value, value, value, value, value}});
  }
};

struct FillInteger {
  Index* out;
  Index value;

  TURNOUT_DEVICE void operator()(Index i) const { out[i] = value; }
};

/// Each head of `out` gets the sum of `summed` heads of `input`, from its own number on. A cell is
/// a pack of a head. A head stride of 0 copies one head to all.
struct CopyHeads {
  StridedHeads input, out;
  int packs, summed;

  TURNOUT_DEVICE void operator()(Index token, int cell) const {
    const int head = cell / packs, column = cell % packs * kPackElements;
    Pack sum = input[head].load(token, column);
    for (int other = 1; other < summed; ++other) {
      const Pack term = input[head + other].load(token, column);
      TURNOUT_UNROLL
      for (int i = 0; i < kPackElements; ++i) sum[i] += term[i];
    }
    out[head].store(token, column, sum);
  }
};

}  // namespace turnout::cuda
