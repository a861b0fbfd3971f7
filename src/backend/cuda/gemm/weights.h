#pragma once

#include "backend/cuda/gemm/dequantize.h"
#include "ops/context.h"
#include "ops/weight_view.h"

// The libraries' GEMMs take only plain matrices, so quantised ones pass through the workspace.

namespace turnout::cuda {

/// One of the parts of quantised weights, from expert `first` on.
QuantizedPart part_of(const WeightView& weights, const QuantizedRows& part, Index first);

/// So many experts' matrices, from `first` on. Those of a quantised view are new, in the workspace.
Tensor matrices_of(Context& context, const WeightView& weights, Index first, Index count);

/// How many experts' matrices to take at once: all, unless they must be dequantised.
Index experts_at_once(const WeightView& weights);

}  // namespace turnout::cuda
