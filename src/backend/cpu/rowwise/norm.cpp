#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"

namespace turnout::cpu {

void rms_norm_forward(Context& context, const Tensor& input, const Tensor& weight, float epsilon,
                      const NormSaved& saved, const Tensor& out) {
  const Index width = input.size(1);
  parallel_rows(context, {input.size(0), width}, [&](Index row, Index, int) {
    prefetch_after(row, width, input, saved.normalized, out);
    saved.inverse_rms.data<float>()[row] =
        simd_of(context).norm_forward(row_of(input, row), weight.data<float>(), epsilon,
                                      row_of(saved.normalized, row), row_of(out, row), width);
  });
}

void rms_norm_backward(Context& context, const NormSaved& saved, const Tensor& weight,
                       const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight,
                       Write write) {
  const Arena::Scope scope(context.workspace());
  const Index width = d_out.size(1);
  const auto blocks = RowBlocks::for_sums(d_out.size(0), width);
  const BlockSums sums(context, blocks, width);
  parallel_rows(context, blocks, [&](Index row, Index, int) {
    prefetch_after(row, width, d_out, saved.normalized, d_input);
    simd_of(context).norm_backward(row_of(d_out, row), row_of(saved.normalized, row),
                                   weight.data<float>(), saved.inverse_rms.data<float>()[row],
                                   row_of(d_input, row), sums.for_row(row), width);
  });
  sums.add_up(d_weight, write);
}

}  // namespace turnout::cpu
