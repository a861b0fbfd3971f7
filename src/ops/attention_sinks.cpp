#include "ops/attention_sinks.h"

#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {
namespace {

void check_sinks(const Attention& attention, const Tensor& sinks) {
  const Tensor& out = attention.out;
  check_rows("out", out, {out.size(0), out.size(1), out.size(2)});
  check_dense("log_sum_exp", attention.log_sum_exp, DType::f32, {out.size(1), out.size(0)});
  check_dense("sinks", sinks, DType::f32, {out.size(1)});
}

}  // namespace

void add_sinks(Context& context, const Attention& attention, const Tensor& sinks) {
  check_sinks(attention, sinks);
  kernels_of(context).add_sinks(context, attention, sinks);
}

void sink_gradient_terms(Context& context, const Attention& attention, const Tensor& sinks,
                         const Tensor& d_out, const Tensor& terms) {
  check_sinks(attention, sinks);
  check_rows("d_out", d_out, attention.out.shape());
  check_dense("terms", terms, DType::f32, {d_out.size(0), d_out.size(1)});
  kernels_of(context).sink_gradient_terms(context, attention, sinks, d_out, terms);
}

}  // namespace turnout
