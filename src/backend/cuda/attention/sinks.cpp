#include "backend/cuda/attention/sinks.h"

#include "backend/cuda/kernels.h"
#include "backend/cuda/rowwise/host.h"

namespace turnout::cuda {

void add_sinks(Context& context, const Attention& attention, const Tensor& sinks) {
  const Tensor& out = attention.out;
  launch_each_cell(context, out.size(0), out.size(1),
                   AddSinks{strided_heads_of(out), pointer<float>(attention.log_sum_exp),
                            pointer<float>(sinks), out.size(0)});
}

void sink_gradient_terms(Context& context, const Attention& attention, const Tensor& sinks,
                         const Tensor& d_out, const Tensor& terms) {
  const Tensor& out = attention.out;
  launch_each_cell(context, out.size(0), out.size(1),
                   SinkGradientTerms{strided_heads_of(out), strided_heads_of(d_out),
                                     pointer<float>(attention.log_sum_exp), pointer<float>(sinks),
                                     rows_of(terms), out.size(0)});
}

}  // namespace turnout::cuda
