#include "backend/cpu/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"

namespace turnout::cpu {
namespace {

void run_pointwise(const Context& context, Pointwise function, const PointwiseInputs& inputs,
                   const Tensor& out, const Tensor& d_out, const PointwiseInputs& gradients) {
  const Tensor& input = inputs.input;
  const Index heads = input.ndim() == 3 ? input.size(1) : 1, width = input.size(input.ndim() - 1);
  parallel_rows(context, {input.size(0), heads * width}, [&](Index token, Index, int) {
    for (Index head = 0; head < heads; ++head) {
      const auto of = [&](const Tensor& tensor) {
        return tensor ? row_of(tensor, token) + head * tensor.stride(1) : Row(nullptr);
      };
      simd_of(context).pointwise(function,
                                 {of(input), of(inputs.factor), of(out), of(d_out),
                                  of(gradients.input), of(gradients.factor)},
                                 width);
    }
  });
}

}  // namespace

void pointwise_forward(Context& context, Pointwise function, const PointwiseInputs& inputs,
                       const Tensor& out) {
  run_pointwise(context, function, inputs, out, {}, {});
}

void pointwise_backward(Context& context, Pointwise function, const PointwiseInputs& inputs,
                        const Tensor& d_out, const PointwiseInputs& gradients) {
  run_pointwise(context, function, inputs, {}, d_out, gradients);
}

}  // namespace turnout::cpu
