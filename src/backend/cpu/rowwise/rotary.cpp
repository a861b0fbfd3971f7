#include <cmath>

#include "backend/cpu/ids.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"

namespace turnout::cpu {

namespace {

void check_positions(const Context& context, const HeadRotation& rotation) {
  check_ids(context, "positions", rotation.positions, 0, rotation.table.size(0));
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
  check_positions(context, rotation);
  const RowBlocks blocks(input.size(0), input.size(1) * input.size(2));
  parallel_rows(context, blocks, [&](Index token, Index, int) {
    prefetch_after(token, input.size(1) * input.size(2), input, out);
    simd_of(context).rotate_forward(rotary_row(rotation, input, token), row_of(input, token),
                                    row_of(out, token));
  });
}

void rotate_heads_backward(Context& context, const HeadRotation& rotation, const Tensor& input,
                           const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight,
                           Write write) {
  check_positions(context, rotation);
  const Arena::Scope scope(context.workspace());
  const auto blocks = RowBlocks::for_sums(input.size(0), input.size(1) * input.size(2));
  const BlockSums sums(context, blocks, input.size(2));
  const Tensor scratch = worker_scratch(context, "unrotated head", input.size(2));
  parallel_rows(context, blocks, [&](Index token, Index, int worker) {
    prefetch_after(token, input.size(1) * input.size(2), input, d_out);
    simd_of(context).rotate_backward(rotary_row(rotation, input, token), row_of(input, token),
                                     row_of(d_out, token), row_of(d_input, token),
                                     sums.for_row(token), scratch.row<float>(worker));
  });
  sums.add_up(d_weight, write);
}

void rotate_in_place(Context& context, const HeadRotation& rotation, Pairing pairing,
                     RopeDirection direction, const Tensor& heads) {
  check_positions(context, rotation);
  const Arena::Scope scope(context.workspace());
  const Index width = heads.size(2), half = width / 2;
  const Index step = pairing == Pairing::halves ? 1 : 2,
              apart = pairing == Pairing::halves ? half : 1;
  const float sign = direction == RopeDirection::forward ? 1 : -1;
  const Tensor scratch = worker_scratch(context, "widened head", width);
  parallel_rows(context, {heads.size(0), heads.size(1) * width},
                [&](Index token, Index, int worker) {
                  const float* angles = rotary_row(rotation, heads, token).cosines_then_sines;
                  auto* values = scratch.row<float>(worker);
                  for (Index head = 0; head < heads.size(1); ++head) {
                    const Row row = row_of(heads[token], head);
                    simd_of(context).scale(row, 1, values, width, false);
                    for (Index i = 0; i < half; ++i) {
                      const float x = values[i * step], y = values[i * step + apart];
                      const float sine = sign * angles[half + i];
                      values[i * step] = x * angles[i] - y * sine;
                      values[i * step + apart] = y * angles[i] + x * sine;
                    }
                    simd_of(context).scale(values, 1, row, width, false);
                  }
                });
}

}  // namespace turnout::cpu
