#include "ops/adamw.h"

#include <cmath>

#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {

AdamWFactors AdamWStep::factors(bool decays) const {
  const auto steps = static_cast<double>(number);
  return {.gradient_scale = static_cast<float>(gradient_scale),
          .beta1 = static_cast<float>(beta1),
          .gain1 = static_cast<float>(1 - beta1),
          .beta2 = static_cast<float>(beta2),
          .gain2 = static_cast<float>(1 - beta2),
          .decay = decays ? static_cast<float>(1 - learning_rate * weight_decay) : 1,
          .step_size = static_cast<float>(learning_rate / (1 - std::pow(beta1, steps))),
          .correction2 = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, steps))),
          .epsilon = static_cast<float>(epsilon)};
}

void adamw_update(Context& context, std::span<const AdamWTensors> parameters,
                  const AdamWStep& step) {
  for (const AdamWTensors& tensors : parameters) {
    const Shape& shape = tensors.weight.shape();
    for (const Tensor& each :
         {tensors.weight, tensors.gradient, tensors.mean, tensors.square_mean}) {
      check_dense("an optimiser tensor", each, DType::f32, shape);
    }
    if (tensors.rounded) check_dense("rounded", tensors.rounded, DType::bf16, shape);
  }
  kernels_of(context).adamw_update(context, parameters, step);
}

}  // namespace turnout
