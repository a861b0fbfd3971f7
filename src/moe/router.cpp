#include "moe/router.h"

#include "kernels/gemm.h"

namespace turnout {

Routing Router::forward(Context& context, Arena& saved, const Tensor& weight, const Tensor& input,
                        const Tensor& losses) const {
  const Routing routing = Routing::allocate(saved, input.size(0), weight.size(0), options_.top_k);
  const Arena::Scope scope(context.workspace());
  const Tensor logits =
      context.workspace().allocate("router.logits", DType::f32, routing.probabilities.shape());
  matmul(context, input, weight.transposed(), logits);
  route_forward(context, logits, options_.normalize, routing, losses);
  return routing;
}

Tensor Router::backward_input(Context& context, Arena& deltas, const Tensor& weight,
                              const Routing& routing, const RoutingGradients& gradients,
                              const Tensor& d_input) const {
  const Tensor d_logits =
      deltas.allocate("router.d_logits", DType::f32, routing.probabilities.shape());
  route_backward(context, routing, options_.normalize, gradients, d_logits);
  matmul(context, d_logits, weight, d_input, Write::accumulate);
  return d_logits;
}

}  // namespace turnout
