#include "ops/convolution.h"

#include "core/error.h"
#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {
namespace {

// Returns the output's shape.
Shape check_convolution(const CausalConvolution& convolution) {
  const auto& [input, weight, bias, positions] = convolution;
  const Index tokens = positions.size(0), channels = weight.size(0);
  check_dense("positions", positions, DType::i64, {tokens});
  check_dense("weight", weight, DType::f32, {channels, std::max<Index>(weight.size(1), 1)});
  check_rows("input", input, {std::max(input.size(0), tokens), channels});
  if (bias) check_dense("bias", bias, DType::f32, {channels});
  return {tokens, channels};
}

}  // namespace

void convolve_forward(Context& context, const CausalConvolution& convolution, const Tensor& out) {
  check_rows("out", out, check_convolution(convolution));
  kernels_of(context).convolve_forward(context, convolution, out);
}

void convolve_backward(Context& context, const CausalConvolution& convolution, const Tensor& d_out,
                       const Tensor& d_input, const Tensor& d_weight, Write write) {
  const Shape shape = check_convolution(convolution);
  require(convolution.input.shape() == shape,
          "a convolution over cached tokens has no backward pass");
  check_rows("d_out", d_out, shape);
  check_rows("d_input", d_input, shape);
  if (d_weight) check_dense("d_weight", d_weight, DType::f32, convolution.weight.shape());
  kernels_of(context).convolve_backward(context, convolution, d_out, d_input, d_weight, write);
}

}  // namespace turnout
