#include "moe/router.h"

#include "kernels/gemm.h"

namespace turnout {

Router::Saved Router::forward(Context& context, Arena& saved, Purpose purpose, const Tensor& weight,
                              const Tensor& input, const GateInputs& gate,
                              const GateReport& report) const {
  GateOptions options = purpose == Purpose::train ? options_.training : options_.evaluation;
  // A capacity would make a token's routes depend on which others were read with it.
  if (purpose == Purpose::generate) options.capacity_factor = INFINITY;
  Saved result{input, gate};
  if (purpose == Purpose::train && options_.jitter > 0) {
    result.input = saved.allocate("router.jittered", DType::f32, input.shape());
    jitter(context, input, options_.jitter, gate.draws, result.input);
  }
  result.gate.logits = saved.allocate("router.logits", DType::f32, {input.size(0), weight.size(0)});
  matmul(context, result.input, weight.transposed(), result.gate.logits);
  result.routing = Routing::allocate(saved, options, result.gate);
  route_forward(context, options, result.gate, result.routing, report);
  return result;
}

Tensor Router::backward_input(Context& context, Arena& deltas, const Tensor& weight,
                              const Saved& saved, const RoutingGradients& gradients,
                              const Tensor& d_input) const {
  const Tensor d_logits = deltas.allocate("router.d_logits", DType::f32, saved.gate.logits.shape());
  route_backward(context, options_.training, saved.gate, saved.routing, gradients, d_logits);
  if (options_.jitter == 0) {
    matmul(context, d_logits, weight, d_input, Write::accumulate);
    return d_logits;
  }
  const Arena::Scope scope(context.workspace());
  const Tensor d_jittered =
      context.workspace().allocate("router.d_jittered", DType::f32, d_input.shape());
  matmul(context, d_logits, weight, d_jittered);
  jitter(context, d_jittered, options_.jitter, saved.gate.draws, d_input, Write::accumulate);
  return d_logits;
}

}  // namespace turnout
