#include "backend/cuda/rowwise/pointwise.h"

#include "backend/cuda/kernels.h"
#include "backend/cuda/rowwise/host.h"

namespace turnout::cuda {
namespace {

void launch_pointwise(const Context& context, Pointwise function, const PointwiseInputs& inputs,
                      const Tensor& out, const Tensor& d_out, const PointwiseInputs& gradients) {
  const Tensor& input = inputs.input;
  const Index head_packs = ceil_div(input.size(input.ndim() - 1), kPackElements);
  launch_each_cell(
      context, input.size(0), (input.ndim() == 3 ? input.size(1) : 1) * head_packs,
      ApplyPointwise{function, strided_heads_of(input), strided_heads_of(inputs.factor),
                     strided_heads_of(out), strided_heads_of(d_out),
                     strided_heads_of(gradients.input), strided_heads_of(gradients.factor),
                     static_cast<int>(head_packs)});
}

}  // namespace

void pointwise_forward(Context& context, Pointwise function, const PointwiseInputs& inputs,
                       const Tensor& out) {
  launch_pointwise(context, function, inputs, out, {}, {});
}

void pointwise_backward(Context& context, Pointwise function, const PointwiseInputs& inputs,
                        const Tensor& d_out, const PointwiseInputs& gradients) {
  launch_pointwise(context, function, inputs, {}, d_out, gradients);
}

}  // namespace turnout::cuda
