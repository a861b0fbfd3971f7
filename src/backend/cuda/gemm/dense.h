#pragma once

#include "ops/context.h"
#include "ops/weight_view.h"

namespace turnout::cuda {

/// out [m, n] = factor · left [m, k] · right [k, n], through cuBLASLt if it can take them.
void multiply_dense(Context& context, const Tensor& left, const Tensor& right, const Tensor& out,
                    float factor, Write write);
/// The same with the transpose of a stack's only matrix, which it may dequantise in the workspace.
void multiply_by_weights(Context& context, const Tensor& input, const WeightView& weights,
                         const Tensor& out, float factor, Write write);

}  // namespace turnout::cuda
