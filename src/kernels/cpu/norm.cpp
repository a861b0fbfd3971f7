#include "kernels/norm.h"

#include <cmath>

#include "kernels/cpu/ids.h"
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

void check_heads(std::string_view name, const Tensor& tensor, const Shape& shape) {
  check_rows(name, tensor, shape);
  require(shape[1] == 1 || tensor.stride(1) == shape[2], "{} must have contiguous heads", name);
}

void check_rotation(const Context& context, const HeadRotation& rotation, const Tensor& input) {
  check_rank("input", input, 3);
  check_heads("input", input, input.shape());
  require(input.size(2) % 2 == 0, "a head of {} elements cannot be rotated in pairs",
          input.size(2));
  check_dense("weight", rotation.weight, DType::f32, {input.size(2)});
  check_dense("table", rotation.table, DType::f32, {rotation.table.size(0), input.size(2)});
  check_ids(context, "positions", rotation.positions, input.size(0), 0, rotation.table.size(0));
}

RotaryRow rotary_row(const HeadRotation& rotation, const Tensor& input, Index token) {
  return {rotation.weight.data<float>(),
          rotation.table.row<float>(rotation.positions.data<Index>()[token]), input.size(1),
          input.size(2), rotation.epsilon};
}

}  // namespace

void rms_norm_forward(Context& context, const Tensor& input, const Tensor& weight, float epsilon,
                      const NormSaved& saved, const Tensor& out) {
  check_norm(saved, weight, input.shape());
  check_rows("input", input, saved.normalized.shape());
  check_rows("out", out, input.shape());
  const Index width = input.size(1);
  parallel_rows(context, {input.size(0), width}, [&](Index row, Index, int) {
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
    context.simd().norm_backward(row_of(d_out, row), row_of(saved.normalized, row),
                                 weight.data<float>(), saved.inverse_rms.data<float>()[row],
                                 row_of(d_input, row), sums.for_row(row), width);
  });
  sums.add_up(d_weight, write);
}

// Frequencies and angles are rounded to f32, as they were when transformers' models were trained.
void fill_rotary_table(Context& context, double theta, const Tensor& table) {
  check_dense("table", table, DType::f32, {table.size(0), table.size(1)});
  const Index half = table.size(1) / 2;
  parallel_for(context, half, [&](Index i, int) {
    const float exponent = static_cast<float>(i) / static_cast<float>(half);
    const float frequency = 1 / std::pow(static_cast<float>(theta), exponent);
    for (Index position = 0; position < table.size(0); ++position) {
      const float angle = static_cast<float>(position) * frequency;
      table.row<float>(position)[i] = std::cos(angle);
      table.row<float>(position)[half + i] = std::sin(angle);
    }
  });
}

void rotate_heads_forward(Context& context, const HeadRotation& rotation, const Tensor& input,
                          const Tensor& out) {
  check_rotation(context, rotation, input);
  check_heads("out", out, input.shape());
  const RowBlocks blocks(input.size(0), input.size(1) * input.size(2));
  parallel_rows(context, blocks, [&](Index token, Index, int) {
    context.simd().rotate_forward(rotary_row(rotation, input, token), row_of(input, token),
                                  row_of(out, token));
  });
}

void rotate_heads_backward(Context& context, const HeadRotation& rotation, const Tensor& input,
                           const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight,
                           Write write) {
  check_rotation(context, rotation, input);
  check_heads("d_out", d_out, input.shape());
  check_heads("d_input", d_input, input.shape());
  if (d_weight) check_rows("d_weight", d_weight, rotation.weight.shape());
  const Arena::Scope scope(context.workspace());
  const RowBlocks blocks(input.size(0), input.size(1) * input.size(2));
  const BlockSums sums(context, blocks, input.size(2));
  const Tensor scratch = worker_scratch(context, "unrotated head", input.size(2));
  parallel_rows(context, blocks, [&](Index token, Index, int worker) {
    context.simd().rotate_backward(rotary_row(rotation, input, token), row_of(input, token),
                                   row_of(d_out, token), row_of(d_input, token),
                                   sums.for_row(token), scratch.row<float>(worker));
  });
  sums.add_up(d_weight, write);
}

}  // namespace turnout
