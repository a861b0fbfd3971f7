#include "backend/cuda/moe/jitter.h"

#include "backend/cuda/kernels.h"
#include "backend/cuda/moe/routing_rng.h"

namespace turnout::cuda {

void jitter(Context& context, const Tensor& input, float spread, const RoutingRng& rng,
            const Tensor& out, Write write) {
  const Arena::Scope scope(context.workspace());
  const Index tokens = input.size(0);
  launch(context, {ceil_div(tokens, JitterRows::kWarps)},
         JitterRows{rows_of(input), rows_of(out), tokens, rng.first_token,
                    router_generator(context, rng, "jitter"), spread, write == Write::accumulate});
}

}  // namespace turnout::cuda
