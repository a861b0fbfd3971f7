#pragma once

#include "kernels/expert_steps.h"

// The CPU's side of the kernels that the GPU also has. Shapes have been checked.

namespace turnout::cpu {

void grouped_forward(Context& context, const Tensor& input, const Tensor& weights,
                     const Tensor& offsets, const Tensor& out);
void grouped_weight_gradient(Context& context, const RowSource& d_out, const RowSource& input,
                             const Tensor& offsets, const Tensor& d_weights, Write write);
void plan_routes(Context& context, const Tensor& chosen, const RoutePlan& plan);
std::unique_ptr<ExpertSteps> expert_steps(const ExpertCall& call);

}  // namespace turnout::cpu
