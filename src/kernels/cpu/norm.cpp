#include "kernels/norm.h"

#include "kernels/checks.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/views.h"

namespace turnout {

using namespace cpu;

namespace {

void check_norm(const NormSaved& saved, const Tensor& weight, const Shape& shape) {
  check_rows("normalized", saved.normalized, {shape[0], shape[1]});
  check_dense("inverse_rms", saved.inverse_rms, DType::f32, {shape[0]});
  check_dense("weight", weight, DType::f32, {shape[1]});
}

}  // namespace

void rms_norm_forward(Context& context, const Tensor& input, const Tensor& weight, float epsilon,
                      const NormSaved& saved, const Tensor& out) {
  check_norm(saved, weight, input.shape());
  check_rows("input", input, saved.normalized.shape());
  check_rows("out", out, input.shape());
  const Index width = input.size(1);
  parallel_rows(context, {input.size(0), width}, [&](Index row, Index, int) {
    prefetch_after(row, width, input, saved.normalized, out);
    saved.inverse_rms.data<float>()[row] =
        context.simd().norm_forward(row_of(input, row), weight.data<float>(), epsilon,
                                    row_of(saved.normalized, row), row_of(out, row), width);
  });
}

void rms_norm_backward(Context& context, const NormSaved& saved, const Tensor& weight,
                       const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight,
                       Write write) {
  check_norm(saved, weight, d_out.shape());
  check_rows("d_out", d_out, saved.normalized.shape());
  check_rows("d_input", d_input, d_out.shape());
  if (d_weight) check_rows("d_weight", d_weight, weight.shape());
  const Arena::Scope scope(context.workspace());
  const Index width = d_out.size(1);
  const RowBlocks blocks(d_out.size(0), width);
  const BlockSums sums(context, blocks, width);
  parallel_rows(context, blocks, [&](Index row, Index, int) {
    prefetch_after(row, width, d_out, saved.normalized, d_input);
    context.simd().norm_backward(row_of(d_out, row), row_of(saved.normalized, row),
                                 weight.data<float>(), saved.inverse_rms.data<float>()[row],
                                 row_of(d_input, row), sums.for_row(row), width);
  });
  sums.add_up(d_weight, write);
}

}  // namespace turnout
