#include "backend/cuda/rowwise/norm.h"

#include "backend/cuda/rowwise/host.h"

namespace turnout::cuda {
namespace {

template <template <int> class Kernel, class... Arguments>
void launch_norm(const Context& context, const Shape& shape, const Arguments&... arguments) {
  constexpr Index kWidestForAWarp = 1024;
  expect(shape[1] < Index{1} << 30);
  if (shape[1] > kWidestForAWarp) {
    return launch(context, {shape[0]}, Kernel<kWideNormLanes>{arguments...});
  }
  launch(context, {ceil_div(shape[0], RowTeam<simt::kWarp>::kRowsPerBlock)},
         Kernel<simt::kWarp>{arguments...});
}

}  // namespace

void rms_norm_forward(Context& context, const Tensor& input, const Tensor& weight, float epsilon,
                      const NormSaved& saved, const Tensor& out) {
  launch_norm<NormForward>(context, input.shape(), rows_of(input), rows_of(weight),
                           rows_of(saved.normalized), rows_of(out),
                           pointer<float>(saved.inverse_rms), input.size(0), epsilon);
}

void rms_norm_backward(Context& context, const NormSaved& saved, const Tensor& weight,
                       const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight,
                       Write write) {
  // The weight's gradient goes first, because `d_input` may be `d_out`.
  if (d_weight) sum_column_products(context, d_out, saved.normalized, d_weight, write);
  launch_norm<NormBackward>(context, d_out.shape(), rows_of(saved.normalized), rows_of(weight),
                            rows_of(d_out), rows_of(d_input), pointer<float>(saved.inverse_rms),
                            d_out.size(0));
}

}  // namespace turnout::cuda
