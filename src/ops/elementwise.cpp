#include "ops/elementwise.h"

#include <algorithm>

#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {

void copy(Context& context, const Tensor& input, const Tensor& out, Write write) {
  check_dense_floats("input", input, out.shape());
  check_dense_floats("out", out, out.shape());
  kernels_of(context).copy(context, input, out, write);
}

void copy_part(Context& context, const Tensor& input, const Tensor& out) {
  const bool has_one_head = out.ndim() == 3 && std::min(input.size(1), out.size(1)) == 1;
  check_rows("out", out, out.shape());
  check_rows("input", input, has_one_head ? out.shape().with(1, input.size(1)) : out.shape());
  kernels_of(context).copy_part(context, input, out);
}

void scale_in_place(Context& context, const Tensor& tensor, float factor) {
  if (factor == 1) return;
  check_dense_floats("tensor", tensor, tensor.shape());
  kernels_of(context).scale_in_place(context, tensor, factor);
}

void fill(Context& context, const Tensor& out, float value) {
  check_dense("out", out, out.dtype(), out.shape());
  if (out.dtype() != DType::i64) check_rows("out", out, out.shape());
  kernels_of(context).fill(context, out, value);
}

void fill_normal(Context& context, const Tensor& out, const CounterRng& random, float deviation,
                 Index first) {
  check_dense_floats("out", out, out.shape());
  kernels_of(context).fill_normal(context, out, random, deviation, first);
}

void sum_of_squares(Context& context, std::span<const Tensor> tensors, const Tensor& sum) {
  for (const Tensor& tensor : tensors) check_dense_floats("tensor", tensor, tensor.shape());
  check_dense("sum", sum, DType::f64, {1});
  kernels_of(context).sum_of_squares(context, tensors, sum);
}

}  // namespace turnout
