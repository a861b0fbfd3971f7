#include "backend/cuda/recurrence/convolution.h"

#include "backend/cuda/kernels.h"
#include "backend/cuda/rowwise/host.h"

namespace turnout::cuda {

void convolve_forward(Context& context, const CausalConvolution& convolution, const Tensor& out) {
  const auto& [input, weight, bias, positions] = convolution;
  const Index tokens = out.size(0);
  launch_each_cell(context, tokens, ceil_div(out.size(1), kPackElements),
                   Convolve{rows_of(input), rows_of(weight), rows_of(bias), rows_of(out),
                            pointer<Index>(positions), tokens, input.size(0) - tokens, false});
}

void convolve_backward(Context& context, const CausalConvolution& convolution, const Tensor& d_out,
                       const Tensor& d_input, const Tensor& d_weight, Write write) {
  const auto& [input, weight, bias, positions] = convolution;
  const Index tokens = d_out.size(0), cells = ceil_div(d_out.size(1), kPackElements);
  launch_each_cell(context, tokens, cells,
                   Convolve{rows_of(d_out),
                            rows_of(weight),
                            {},
                            rows_of(d_input),
                            pointer<Index>(positions),
                            tokens,
                            0,
                            true});
  if (!d_weight) return;
  const Arena::Scope scope(context.workspace());
  const Tensor partials = context.workspace().allocate(
      "partial sums", DType::f32, {ceil_div(tokens, SumTapGradients::kRun), weight.elements()});
  launch_each_cell(context, partials.size(0), cells,
                   SumTapGradients{rows_of(input), rows_of(d_out), rows_of(partials),
                                   pointer<Index>(positions), tokens, weight.size(1)});
  sum_column_products(context, partials, {}, d_weight.flattened(), write);
}

}  // namespace turnout::cuda
