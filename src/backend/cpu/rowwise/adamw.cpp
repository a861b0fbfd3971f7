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
    const auto part = [&](const Tensor& whole) {
      return whole ? whole.data<float>() + piece.first : nullptr;
    };
    const AdamWRows rows{part(tensors.weight), part(tensors.gradient), part(tensors.mean),
                         part(tensors.square_mean),
                         tensors.rounded ? piece.of(tensors.rounded) : Row(nullptr)};
    const AdamWFactors& factors = tensors.decays ? with_decay : without_decay;
    if (!tensors.moments) return simd_of(context).adamw(rows, factors, piece.count);
    simd_of(context).adamw_quantized(rows, tensors.moments.data<std::uint16_t>() + piece.first,
                                     factors, piece.count);
  });
}

}  // namespace turnout::cpu
