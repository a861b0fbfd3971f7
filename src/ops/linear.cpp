#include "ops/linear.h"

#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {
namespace {

// low_rank = scale · input · factor, rounded once.
void fill_low_rank(Context& context, const Tensor& input, const Tensor& factor, float scale,
                   const Tensor& low_rank) {
  const Tensor sums = context.workspace().allocate("lora.sums", DType::f32, low_rank.shape());
  matmul(context, input, factor, sums);
  scale_in_place(context, sums, scale);
  copy(context, sums, low_rank);
}

}  // namespace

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

// The adapter's term is the smaller, so it goes first, and rounding it costs next to nothing.
void project_with_dropout(Context& context, const Projection& projection, const DropoutMask& mask,
                          const Tensor& bias, const Tensor& input, const Tensor& low_rank,
                          const Tensor& out, Write write) {
  const Arena::Scope scope(context.workspace());
  fill_low_rank(context, masked(context, mask, input), projection.lora_a[0].transposed(),
                projection.lora_scale, low_rank);
  matmul(context, low_rank, projection.lora_b[0].transposed(), out, write);
  project(context, {projection.weight}, bias, input, {}, out, Write::accumulate);
}

void project_back_with_dropout(Context& context, const Projection& projection,
                               const DropoutMask& mask, const Tensor& d_out,
                               const Tensor& d_low_rank, const Tensor& d_input, Write write) {
  const Arena::Scope scope(context.workspace());
  fill_low_rank(context, d_out, projection.lora_b[0], projection.lora_scale, d_low_rank);
  const Tensor term =
      context.workspace().allocate("lora.d_input", d_input.dtype(), d_input.shape());
  matmul(context, d_low_rank, projection.lora_a[0], term);
  apply_mask(context, mask, term, d_input, write);
  project(context, {projection.weight.transposed()}, {}, d_out, {}, d_input, Write::accumulate);
}

void sum_columns(Context& context, const Tensor& d_out, const Tensor& d_bias, Write write) {
  check_rows("d_out", d_out, {d_out.size(0), d_bias.size(0)});
  kernels_of(context).sum_columns(context, d_out, d_bias, write);
}

}  // namespace turnout
