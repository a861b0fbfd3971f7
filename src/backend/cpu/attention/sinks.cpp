#include <cmath>

#include "backend/cpu/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"

namespace turnout::cpu {

void add_sinks(Context& context, const Attention& attention, const Tensor& sinks) {
  const Tensor& out = attention.out;
  parallel_rows(context, {out.size(0), out.size(1) * out.size(2)}, [&](Index token, Index, int) {
    for (Index head = 0; head < out.size(1); ++head) {
      float& log_sum_exp = attention.log_sum_exp.row<float>(head)[token];
      const float sink = sinks.data<float>()[head], lead = log_sum_exp - sink;
      const float smaller = std::exp(-std::abs(lead));
      const Row row = row_of(out[token], head);
      simd_of(context).scale(row, (lead > 0 ? 1 : smaller) / (1 + smaller), row, out.size(2),
                             false);
      log_sum_exp = std::max(log_sum_exp, sink) + std::log1p(smaller);
    }
  });
}

void sink_gradient_terms(Context& context, const Attention& attention, const Tensor& sinks,
                         const Tensor& d_out, const Tensor& terms) {
  const Tensor& out = attention.out;
  parallel_rows(context, {out.size(0), out.size(1) * out.size(2)}, [&](Index token, Index, int) {
    for (Index head = 0; head < out.size(1); ++head) {
      terms.row<float>(token)[head] =
          -std::exp(sinks.data<float>()[head] - attention.log_sum_exp.row<float>(head)[token]) *
          simd_of(context).dot(row_of(d_out[token], head), row_of(out[token], head), out.size(2));
    }
  });
}

}  // namespace turnout::cpu
