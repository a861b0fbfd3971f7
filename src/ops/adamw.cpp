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
          .epsilon = static_cast<float>(epsilon),
          .step = static_cast<std::uint32_t>(number)};
}

void adamw_update(Context& context, std::span<const AdamWTensors> parameters,
                  const AdamWStep& step) {
  for (const AdamWTensors& tensors : parameters) {
    const Shape& shape = tensors.weight.shape();
    check_dense("weight", tensors.weight, DType::f32, shape);
    check_dense("gradient", tensors.gradient, DType::f32, shape);
    if (tensors.moments) {
      check_dense("moments", tensors.moments, DType::u16, shape);
    } else {
      check_dense("mean", tensors.mean, DType::f32, shape);
      check_dense("square_mean", tensors.square_mean, DType::f32, shape);
    }
    if (tensors.rounded) check_dense("rounded", tensors.rounded, DType::bf16, shape);
  }
  kernels_of(context).adamw_update(context, parameters, step);
}

}  // namespace turnout
