#pragma once

#include "backend/cuda/views.h"
#include "core/random.h"

namespace turnout::cuda {

/// The kernel of `jitter`, with a warp for each token.
struct JitterRows {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * simt::kWarp;

  Rows input, out;
  Index tokens, first_token;
  const CounterRng* random;
  float spread;
  bool accumulates;

  TURNOUT_DEVICE void operator()() const {
    const Index token = Index{simt::block_x()} * kWarps + simt::warp();
    if (token >= tokens) return;
    const CounterRng generator = *random;
    const Index first_draw = (first_token + token) * input.width;
    for (Index column = simt::lane() * kPackElements; column < input.width;
         column += simt::kWarp * kPackElements) {
      Pack pack = input.load(token, column);
      TURNOUT_UNROLL
      for (int i = 0; i < kPackElements; ++i) {
        const double uniform = generator.uniform(first_draw + column + i);
        pack[i] *= static_cast<float>(1 + spread * (2 * uniform - 1));
      }
      out.write(token, column, pack, accumulates);
    }
  }
};

}  // namespace turnout::cuda
