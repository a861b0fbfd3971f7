#pragma once

#include "backend/cuda/rowwise/heads.h"
#include "backend/cuda/rowwise/packs.h"

// The kernels of ops/convolution.h. A cell is a pack of channels.

namespace turnout::cuda {

/// The forward pass, or with `is_backward` the input's gradient, which reads later rows in place of
/// earlier ones.
struct Convolve {
  Rows input, weight, bias, out;  // `bias` may be absent.
  const Index* positions;
  Index tokens, cached;
  bool is_backward;

  TURNOUT_DEVICE void operator()(Index token, int cell) const {
    const Index column = Index{cell} * kPackElements, taps = weight.width;
    Pack sum = bias.data != nullptr ? bias.load(0, column) : Pack{};
    for (Index lag = 0; lag < taps; ++lag) {
      const Index row = is_backward ? token + lag : cached + token - lag;
      if (row < 0 || row >= cached + tokens || lag > positions[is_backward ? row : token]) break;
      const Pack x = input.load(row, column);
      TURNOUT_UNROLL
      for (int i = 0; i < kPackElements; ++i) {
        if (column + i < out.width) sum[i] += x[i] * weight.get(column + i, taps - 1 - lag);
      }
    }
    out.store(token, column, sum);
  }
};

/// Row r of `partials` [runs, channels · taps] gets the weight's gradient from run r of the tokens.
struct SumTapGradients {
  static constexpr Index kRun = 64;

  Rows input, d_out, partials;
  const Index* positions;
  Index tokens, taps;

  TURNOUT_DEVICE void operator()(Index run, int cell) const {
    const Index column = Index{cell} * kPackElements;
    for (Index lag = 0; lag < taps; ++lag) {
      Pack sum{};
      for (Index token = run * kRun; token < (run + 1) * kRun && token < tokens; ++token) {
        if (lag > token || lag > positions[token]) continue;
        sum = packs::plus(sum,
                          packs::times(input.load(token - lag, column), d_out.load(token, column)));
      }
      TURNOUT_UNROLL
      for (int i = 0; i < kPackElements; ++i) {
        if (column + i < input.width)
          partials.set(run, (column + i) * taps + taps - 1 - lag, sum[i]);
      }
    }
  }
};

}  // namespace turnout::cuda
