#include "ops/rotary.h"

#include "core/error.h"
#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {
namespace {

void check_heads(std::string_view name, const Tensor& tensor, const Shape& shape) {
  check_rows(name, tensor, shape);
  require(shape[1] == 1 || tensor.stride(1) == shape[2], "{} must have contiguous heads", name);
}

void check_rotation(const HeadRotation& rotation, const Tensor& input) {
  check_rank("input", input, 3);
  check_rows("input", input, input.shape());
  require(input.size(2) % 2 == 0, "head_dim is {}; it must be even for RoPE", input.size(2));
  if (rotation.weight) check_dense("weight", rotation.weight, DType::f32, {input.size(2)});
  check_dense("table", rotation.table, DType::f32, {rotation.table.size(0), input.size(2)});
  check_dense("positions", rotation.positions, DType::i64, {input.size(0)});
}

}  // namespace

void fill_rotary_table(Context& context, std::span<const float> frequencies, float amplitude,
                       const Tensor& table) {
  check_dense("table", table, DType::f32, {table.size(0), 2 * std::ssize(frequencies)});
  kernels_of(context).fill_rotary_table(context, frequencies, amplitude, table);
}

void rotate_heads_forward(Context& context, const HeadRotation& rotation, const Tensor& input,
                          const Tensor& out) {
  check_rotation(rotation, input);
  check_heads("input", input, input.shape());
  check_heads("out", out, input.shape());
  kernels_of(context).rotate_heads_forward(context, rotation, input, out);
}

void rotate_heads_backward(Context& context, const HeadRotation& rotation, const Tensor& input,
                           const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight,
                           Write write) {
  check_rotation(rotation, input);
  check_heads("input", input, input.shape());
  check_heads("d_out", d_out, input.shape());
  check_heads("d_input", d_input, input.shape());
  if (d_weight) check_rows("d_weight", d_weight, rotation.weight.shape());
  kernels_of(context).rotate_heads_backward(context, rotation, input, d_out, d_input, d_weight,
                                            write);
}

void rotate_in_place(Context& context, const HeadRotation& rotation, Pairing pairing,
                     RopeDirection direction, const Tensor& heads) {
  check_rotation(rotation, heads);
  kernels_of(context).rotate_in_place(context, rotation, pairing, direction, heads);
}

}  // namespace turnout
