#pragma once

#include "ops/context.h"
#include "ops/weight_view.h"

namespace turnout::cuda {

/// Launches DecodeGemm. `offsets` are validated, or null for one group with all the rows.
void multiply_decoding(const Context& context, const Tensor& input, const WeightView& weights,
                       const Index* offsets, const Tensor& out, float factor, Write write);

}  // namespace turnout::cuda
