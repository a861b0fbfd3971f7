#include "kernels/adamw.h"

#include <cmath>

#include "kernels/cpu/pieces.h"

namespace turnout {

using namespace cpu;

void adamw_update(Context& context, std::span<const AdamWTensors> parameters,
                  const AdamWStep& step) {
  Pieces pieces;
  for (const AdamWTensors& tensors : parameters) {
    const Shape& shape = tensors.weight.shape();
    for (const Tensor& each :
         {tensors.weight, tensors.gradient, tensors.mean, tensors.square_mean}) {
      check_dense("an optimiser tensor", each, DType::f32, shape);
    }
    if (tensors.rounded) check_dense("rounded", tensors.rounded, DType::bf16, shape);
    pieces.add(tensors.weight);
  }

  const auto number = static_cast<double>(step.number);
  const AdamWFactors without_decay{
      .gradient_scale = static_cast<float>(step.gradient_scale),
      .beta1 = static_cast<float>(step.beta1),
      .gain1 = static_cast<float>(1 - step.beta1),
      .beta2 = static_cast<float>(step.beta2),
      .gain2 = static_cast<float>(1 - step.beta2),
      .decay = 1,
      .step_size = static_cast<float>(step.learning_rate / (1 - std::pow(step.beta1, number))),
      .correction2 = static_cast<float>(1 / std::sqrt(1 - std::pow(step.beta2, number))),
      .epsilon = static_cast<float>(step.epsilon)};
  AdamWFactors with_decay = without_decay;
  with_decay.decay = static_cast<float>(1 - step.learning_rate * step.weight_decay);

  pieces.for_each(context, [&](const Piece& piece) {
    const AdamWTensors& tensors = parameters[piece.tensor];
    const auto part = [&](const Tensor& whole) { return whole.data<float>() + piece.first; };
    context.simd().adamw(
        {part(tensors.weight), part(tensors.gradient), part(tensors.mean),
         part(tensors.square_mean), tensors.rounded ? piece.of(tensors.rounded) : Row(nullptr)},
        tensors.decays ? with_decay : without_decay, piece.count);
  });
}

}  // namespace turnout
