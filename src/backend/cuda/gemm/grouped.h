#pragma once

#include "ops/context.h"
#include "ops/weight_view.h"

namespace turnout::cuda {

/// `grouped_forward` times a factor. When accumulating, rows past the last group that were zero
/// stay zero.
void multiply_groups(Context& context, const Tensor& input, const WeightView& weights,
                     const Tensor& offsets, const Tensor& out, float factor, Write write);

}  // namespace turnout::cuda
