#include "ops/linear.h"

#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {

Projection transposed(const Projection& projection) {
  if (!projection.lora_a) return {projection.weight.transposed()};
  return {projection.weight.transposed(), projection.lora_b.transposed(),
          projection.lora_a.transposed(), projection.lora_scale};
}

void project(Context& context, const Projection& projection, const Tensor& bias,
             const Tensor& input, const Tensor& low_rank, const Tensor& out, Write write) {
  const Index rows = input.size(0);
  check_rows("input", input, {rows, input.size(1)});
  check_rows("out", out, {rows, out.size(1)});
  check_projection("weight", projection, {1, out.size(1), input.size(1)}, low_rank, rows);
  if (bias) check_dense("bias", bias, DType::f32, {out.size(1)});
  kernels_of(context).project(context, projection, bias, input, low_rank, out, write);
}

void sum_columns(Context& context, const Tensor& d_out, const Tensor& d_bias, Write write) {
  check_rows("d_out", d_out, {d_out.size(0), d_bias.size(0)});
  kernels_of(context).sum_columns(context, d_out, d_bias, write);
}

}  // namespace turnout
