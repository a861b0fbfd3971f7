#include "ops/pointwise.h"

#include "core/error.h"
#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {
namespace {

void check_pointwise(Pointwise function, const PointwiseInputs& inputs,
                     std::initializer_list<Tensor> others) {
  const Shape& shape = inputs.input.shape();
  require(shape.ndim() > 1, "input must have two or three axes");
  check_rows("input", inputs.input, shape);
  if (inputs.factor) check_rows("factor", inputs.factor, shape);
  for (const Tensor& other : others) {
    if (other) check_rows("an output or a gradient", other, shape);
  }
  require(function.function < Pointwise::Function::clamp || function.limit > 0,
          "limit must be positive");
}

}  // namespace

void pointwise_forward(Context& context, Pointwise function, const PointwiseInputs& inputs,
                       const Tensor& out) {
  check_pointwise(function, inputs, {out});
  kernels_of(context).pointwise_forward(context, function, inputs, out);
}

void pointwise_backward(Context& context, Pointwise function, const PointwiseInputs& inputs,
                        const Tensor& d_out, const PointwiseInputs& gradients) {
  check_pointwise(function, inputs, {d_out, gradients.input, gradients.factor});
  kernels_of(context).pointwise_backward(context, function, inputs, d_out, gradients);
}

}  // namespace turnout
