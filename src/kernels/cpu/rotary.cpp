#include "kernels/rotary.h"

#include <cmath>

#include "kernels/cpu/ids.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/views.h"

namespace turnout {

using namespace cpu;

namespace {

void check_heads(std::string_view name, const Tensor& tensor, const Shape& shape) {
  check_rows(name, tensor, shape);
  require(shape[1] == 1 || tensor.stride(1) == shape[2], "{} must have contiguous heads", name);
}

void check_rotation(const Context& context, const HeadRotation& rotation, const Tensor& input) {
  check_rank("input", input, 3);
  check_rows("input", input, input.shape());
  require(input.size(2) % 2 == 0, "a head of {} elements cannot be rotated in pairs",
          input.size(2));
  if (rotation.weight) check_dense("weight", rotation.weight, DType::f32, {input.size(2)});
  check_dense("table", rotation.table, DType::f32, {rotation.table.size(0), input.size(2)});
  check_ids(context, "positions", rotation.positions, input.size(0), 0, rotation.table.size(0));
}

RotaryRow rotary_row(const HeadRotation& rotation, const Tensor& input, Index token) {
  return {rotation.weight.data<float>(),
          rotation.table.row<float>(rotation.positions.data<Index>()[token]), input.size(1),
          input.size(2), rotation.epsilon};
}

}  // namespace

// Angles are rounded to f32, as they were when transformers' models were trained.
void fill_rotary_table(Context& context, std::span<const float> frequencies, float amplitude,
                       const Tensor& table) {
  const Index half = std::ssize(frequencies);
  check_dense("table", table, DType::f32, {table.size(0), 2 * half});
  parallel_for(context, half, [&](Index i, int) {
    for (Index position = 0; position < table.size(0); ++position) {
      const float angle = static_cast<float>(position) * frequencies[i];
      table.row<float>(position)[i] = amplitude * std::cos(angle);
      table.row<float>(position)[half + i] = amplitude * std::sin(angle);
    }
  });
}

void rotate_heads_forward(Context& context, const HeadRotation& rotation, const Tensor& input,
                          const Tensor& out) {
  check_rotation(context, rotation, input);
  check_heads("input", input, input.shape());
  check_heads("out", out, input.shape());
  const RowBlocks blocks(input.size(0), input.size(1) * input.size(2));
  parallel_rows(context, blocks, [&](Index token, Index, int) {
    prefetch_after(token, input.size(1) * input.size(2), input, out);
    context.simd().rotate_forward(rotary_row(rotation, input, token), row_of(input, token),
                                  row_of(out, token));
  });
}

void rotate_heads_backward(Context& context, const HeadRotation& rotation, const Tensor& input,
                           const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight,
                           Write write) {
  check_rotation(context, rotation, input);
  check_heads("input", input, input.shape());
  check_heads("d_out", d_out, input.shape());
  check_heads("d_input", d_input, input.shape());
  if (d_weight) check_rows("d_weight", d_weight, rotation.weight.shape());
  const Arena::Scope scope(context.workspace());
  const RowBlocks blocks(input.size(0), input.size(1) * input.size(2));
  const BlockSums sums(context, blocks, input.size(2));
  const Tensor scratch = worker_scratch(context, "unrotated head", input.size(2));
  parallel_rows(context, blocks, [&](Index token, Index, int worker) {
    prefetch_after(token, input.size(1) * input.size(2), input, d_out);
    context.simd().rotate_backward(rotary_row(rotation, input, token), row_of(input, token),
                                   row_of(d_out, token), row_of(d_input, token),
                                   sums.for_row(token), scratch.row<float>(worker));
  });
  sums.add_up(d_weight, write);
}

void rotate_in_place(Context& context, const HeadRotation& rotation, Pairing pairing, Turn turn,
                     const Tensor& heads) {
  check_rotation(context, rotation, heads);
  const Arena::Scope scope(context.workspace());
  const Index width = heads.size(2), half = width / 2;
  const Index step = pairing == Pairing::halves ? 1 : 2,
              apart = pairing == Pairing::halves ? half : 1;
  const float sign = turn == Turn::forward ? 1 : -1;
  const Tensor scratch = worker_scratch(context, "widened head", width);
  parallel_rows(context, {heads.size(0), heads.size(1) * width},
                [&](Index token, Index, int worker) {
                  const float* angles = rotary_row(rotation, heads, token).cosines_then_sines;
                  auto* values = scratch.row<float>(worker);
                  for (Index head = 0; head < heads.size(1); ++head) {
                    const Row row = row_of(heads[token], head);
                    context.simd().scale(row, 1, values, width, false);
                    for (Index i = 0; i < half; ++i) {
                      const float x = values[i * step], y = values[i * step + apart];
                      const float sine = sign * angles[half + i];
                      values[i * step] = x * angles[i] - y * sine;
                      values[i * step + apart] = y * angles[i] + x * sine;
                    }
                    context.simd().scale(values, 1, row, width, false);
                  }
                });
}

}  // namespace turnout
