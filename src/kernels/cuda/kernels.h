#pragma once

#include "kernels/expert_steps.h"

// The GPU's side of the kernels of the same names. Shapes have been checked.

namespace turnout::cuda {

/// out (+)= factor · input · weightsᵀ.
void grouped_forward(Context& context, const RowSource& input, const Tensor& weights,
                     const Tensor& offsets, const Tensor& out, float factor = 1,
                     Write write = Write::overwrite);
void grouped_weight_gradient(Context& context, const RowSource& d_out, const RowSource& input,
                             const Tensor& offsets, const Tensor& d_weights, Write write);
void plan_routes(Context& context, const Tensor& chosen, const RoutePlan& plan);
std::unique_ptr<ExpertSteps> expert_steps(const ExpertCall& call);

/// The rows in order. It may take workspace.
Tensor gathered(Context& context, const RowSource& source);

}  // namespace turnout::cuda
