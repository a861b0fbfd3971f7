#pragma once

#include "ops/context.h"

namespace turnout::cuda {

/// As `grouped_forward`, times a factor. Accumulating too leaves zeros past the last group, if they
/// were there before.
void multiply_groups(Context& context, const Tensor& input, const Tensor& weights,
                     const Tensor& offsets, const Tensor& out, float factor, Write write);

}  // namespace turnout::cuda
