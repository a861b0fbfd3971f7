#include "ops/gemm.h"

#include "core/error.h"
#include "core/plural.h"
#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {
namespace {

Index row_count(std::string_view name, const RowSource& source) {
  check_rank(name, source.matrix, 2);
  if (!source.picks) {
    check_operand(name, source.matrix, source.matrix.shape());
    return source.matrix.size(0);
  }
  check_rows(name, source.matrix, source.matrix.shape());
  check_dense("picks", source.picks, DType::i64, {source.picks.size(0)});
  if (source.places)
    check_dense("places", source.places, DType::i64,
                {source.matrix.size(0), source.places.size(1)});
  return source.picks.size(0);
}

}  // namespace

void matmul(Context& context, const Tensor& left, const Tensor& right, const Tensor& out,
            Write write) {
  check_rank("left", left, 2);
  check_operand("left", left, left.shape());
  check_operand("right", right, {left.size(1), right.size(1)});
  check_rows("out", out, {left.size(0), right.size(1)});
  kernels_of(context).matmul(context, left, right, out, write);
}

void grouped_forward(Context& context, const Tensor& input, const Tensor& weights,
                     const Tensor& offsets, const Tensor& out) {
  const Index rows = row_count("input", {input});
  check_operand("weights", weights, {check_offsets(offsets), weights.size(1), input.size(1)});
  check_rows("out", out, {rows, weights.size(1)});
  kernels_of(context).grouped_forward(context, input, weights, offsets, out);
}

void grouped_input_gradient(Context& context, const Tensor& d_out, const Tensor& weights,
                            const Tensor& offsets, const Tensor& d_input) {
  check_rank("weights", weights, 3);
  grouped_forward(context, d_out, weights.transposed(), offsets, d_input);
}

void grouped_weight_gradient(Context& context, const RowSource& d_out, const RowSource& input,
                             const Tensor& offsets, const Tensor& d_weights, Write write) {
  const Index rows = row_count("d_out", d_out), input_rows = row_count("input", input);
  if (input_rows != rows) refuse("input has {}, but d_out has {}", plural(input_rows, "row"), rows);
  check_operand("d_weights", d_weights,
                {check_offsets(offsets), d_out.matrix.size(1), input.matrix.size(1)});
  const auto run = kernels_of(context).grouped_weight_gradient;
  const bool is_transposed = d_weights.stride(2) != 1 && d_weights.size(2) > 1;
  is_transposed ? run(context, input, d_out, offsets, d_weights.transposed(), write)
                : run(context, d_out, input, offsets, d_weights, write);
}

}  // namespace turnout
