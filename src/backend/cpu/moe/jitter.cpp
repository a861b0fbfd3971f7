#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"

namespace turnout::cpu {

void jitter(Context& context, const Tensor& input, float spread, const RoutingRng& rng,
            const Tensor& out, Write write) {
  const Index hidden = input.size(1);
  const Arena::Scope scope(context.workspace());
  const Tensor scratch = worker_scratch(context, "jitter", hidden);
  const CounterRng random = rng.generator("jitter");
  parallel_rows(context, {input.size(0), hidden}, [&](Index token, Index, int worker) {
    auto* values = scratch.row<float>(worker);
    simd_of(context).scale(row_of(input, token), 1, values, hidden, false);
    for (Index i = 0; i < hidden; ++i) {
      const double uniform = random.uniform((rng.first_token + token) * hidden + i);
      values[i] *= static_cast<float>(1 + spread * (2 * uniform - 1));
    }
    simd_of(context).scale(values, 1, row_of(out, token), hidden, write == Write::accumulate);
  });
}

}  // namespace turnout::cpu
