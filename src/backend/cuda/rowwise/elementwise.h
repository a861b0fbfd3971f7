#pragma once

#include "backend/cuda/rowwise/heads.h"
#include "backend/cuda/rowwise/packs.h"

namespace turnout::cuda {

/// out = factor · input, or that plus out, for one row. An index is a pack.
struct ScalePack {
  Rows input, out;
  float factor;
  bool accumulates;

  TURNOUT_DEVICE void operator()(Index i) const {
    const Index column = i * kPackElements;
    out.write(0, column, packs::times(input.load(0, column), factor), accumulates);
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
  int head_packs, summed;

  TURNOUT_DEVICE void operator()(Index token, int cell) const {
    const int head = cell / head_packs, column = cell % head_packs * kPackElements;
    Pack sum = input[head].load(token, column);
    for (int other = 1; other < summed; ++other) {
      sum = packs::plus(sum, input[head + other].load(token, column));
    }
    out[head].store(token, column, sum);
  }
};

}  // namespace turnout::cuda
