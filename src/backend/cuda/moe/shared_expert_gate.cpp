#include "backend/cuda/moe/shared_expert_gate.h"

#include "backend/cuda/kernels.h"

namespace turnout::cuda {
namespace {

ResidualInputs residual_inputs_of(const ResidualMix& mix) {
  return {pointer<float>(mix.logits), pointer<float>(mix.bias), pointer<float>(mix.route_weights),
          mix.route_weights.size(1)};
}

}  // namespace

void mix_residual_forward(Context& context, const ResidualMix& mix, const MixedWeights& out) {
  launch_each(
      context, mix.logits.size(0),
      MixResidual{residual_inputs_of(mix), pointer<float>(out.routed), pointer<float>(out.shared)});
}

void mix_residual_backward(Context& context, const ResidualMix& mix, const MixedWeights& d_out,
                           const ResidualMix& gradients, Write write) {
  const Index tokens = mix.logits.size(0);
  auto* d_logits = pointer<float>(gradients.logits);
  launch_each(context, tokens,
              MixResidualBackward{residual_inputs_of(mix), pointer<float>(d_out.routed),
                                  pointer<float>(d_out.shared), d_logits,
                                  pointer<float>(gradients.route_weights)});
  if (!gradients.bias) return;
  launch(context, {},
         SumResidualBias{d_logits, tokens, pointer<float>(gradients.bias),
                         write == Write::accumulate});
}

void gate_shared_forward(Context& context, const Tensor& logits) {
  launch_each(context, logits.size(0), GateShared{pointer<float>(logits)});
}

void gate_shared_backward(Context& context, const Tensor& shares, const Tensor& gradient) {
  launch_each(context, shares.size(0),
              GateSharedBackward{pointer<float>(shares), pointer<float>(gradient)});
}

}  // namespace turnout::cuda
