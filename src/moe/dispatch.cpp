#include "moe/dispatch.h"

namespace turnout {

ExpertBatch dispatch(Context& context, Arena& saved, const Tensor& input, const Tensor& chosen,
                     const Tensor& route_weights, Index experts, Index width) {
  const Index tokens = input.size(0);
  const Index top_k = chosen ? chosen.size(1) : 1;
  const RoutePlan plan = RoutePlan::allocate(saved, tokens, top_k, experts);
  plan_routes(context, chosen, plan);
  return {input, route_weights, plan, Activation{},
          saved.allocate("experts.preactivations", input.dtype(), {tokens * top_k, 2 * width})};
}

}  // namespace turnout
