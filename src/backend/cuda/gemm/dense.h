#pragma once

#include "ops/context.h"

namespace turnout::cuda {

/// out [m, n] = factor · left [m, k] · right [k, n], through cuBLASLt if it can take them.
void multiply_dense(Context& context, const Tensor& left, const Tensor& right, const Tensor& out,
                    float factor, Write write);

}  // namespace turnout::cuda
