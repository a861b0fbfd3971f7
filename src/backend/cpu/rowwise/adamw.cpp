#include "backend/cpu/kernels.h"
#include "backend/cpu/rowwise/pieces.h"

namespace turnout::cpu {

void adamw_update(Context& context, std::span<const AdamWTensors> parameters,
                  const AdamWStep& step) {
  Pieces pieces;
  for (const AdamWTensors& tensors : parameters) pieces.add(tensors.weight);
  const AdamWFactors with_decay = step.factors(true), without_decay = step.factors(false);
  pieces.for_each(context, [&](const Piece& piece) {
    const AdamWTensors& tensors = parameters[piece.tensor];
    const auto part = [&](const Tensor& whole) { return whole.data<float>() + piece.first; };
    simd_of(context).adamw(
        {part(tensors.weight), part(tensors.gradient), part(tensors.mean),
         part(tensors.square_mean), tensors.rounded ? piece.of(tensors.rounded) : Row(nullptr)},
        tensors.decays ? with_decay : without_decay, piece.count);
  });
}

}  // namespace turnout::cpu
