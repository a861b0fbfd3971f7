#pragma once

#include "backend/cuda/rowwise/heads.h"
#include "backend/cuda/rowwise/packs.h"
#include "ops/pointwise.h"

namespace turnout::cuda {

/// Both passes of a pointwise function. A cell is a pack of a head, and absent tensors are skipped.
struct ApplyPointwise {
  Pointwise function;
  StridedHeads input, factor, out, d_out, d_input, d_factor;
  int head_packs;

  struct Point {
    float value, slope;
  };

  TURNOUT_DEVICE Point at(float x) const {
    using Function = Pointwise::Function;
    const float limit = function.limit;
    if (function.function == Function::identity) return {x, 1};
    if (function.function == Function::clamp)
      return fabsf(x) > limit ? Point{copysignf(limit, x), 0} : Point{x, 1};
    if (function.function == Function::soft_cap) {
      const float unit = tanhf(x / limit);
      return {limit * unit, 1 - unit * unit};
    }
    const float open = 1 / (1 + expf(-x));
    if (function.function == Function::sigmoid) return {open, open * (1 - open)};
    return {x * open, open + x * open * (1 - open)};
  }

  TURNOUT_DEVICE void operator()(Index token, int cell) const {
    const int head = cell / head_packs, column = cell % head_packs * kPackElements;
    const auto load = [&](const StridedHeads& from) {
      return from.first.data != nullptr ? from[head].load(token, column)
                                        : packs::each([](int) { return 1.0F; });
    };
    const auto store = [&](const StridedHeads& to, const Pack& pack) {
      if (to.first.data != nullptr) to[head].store(token, column, pack);
    };
    const Pack x = load(input), factors = load(factor), gradient = load(d_out);
    Pack values, slopes;
    TURNOUT_UNROLL
    for (int i = 0; i < kPackElements; ++i) {
      const Point point = at(x[i]);
      values[i] = point.value;
      slopes[i] = point.slope;
    }
    store(out, packs::times(values, factors));
    store(d_input, packs::times(packs::times(gradient, slopes), factors));
    store(d_factor, packs::times(gradient, values));
  }
};

}  // namespace turnout::cuda
