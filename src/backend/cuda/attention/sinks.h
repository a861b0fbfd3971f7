#pragma once

#include "backend/cuda/rowwise/heads.h"
#include "backend/cuda/rowwise/packs.h"

// The kernels of ops/attention_sinks.h. A cell is a head, which one thread takes whole.

namespace turnout::cuda {

struct AddSinks {
  StridedHeads out;
  float* log_sum_exp;
  const float* sinks;
  Index tokens;

  TURNOUT_DEVICE void operator()(Index token, int head) const {
    float& total = log_sum_exp[head * tokens + token];
    const float lead = total - sinks[head], smaller = expf(-fabsf(lead));
    const float kept = (lead > 0 ? 1 : smaller) / (1 + smaller);
    const Rows rows = out[head];
    for (Index column = 0; column < rows.width; column += kPackElements)
      rows.store(token, column, packs::times(rows.load(token, column), kept));
    total = fmaxf(total, sinks[head]) + log1pf(smaller);
  }
};

struct SinkGradientTerms {
  StridedHeads out, d_out;
  const float *log_sum_exp, *sinks;
  Rows terms;
  Index tokens;

  TURNOUT_DEVICE void operator()(Index token, int head) const {
    float delta = 0;
    for (Index column = 0; column < out.first.width; column += kPackElements)
      delta += packs::dot(out[head].load(token, column), d_out[head].load(token, column));
    terms.set(token, head, -expf(sinks[head] - log_sum_exp[head * tokens + token]) * delta);
  }
};

}  // namespace turnout::cuda
