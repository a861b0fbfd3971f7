#include "backend/cuda/rowwise/rotary.h"

#include "backend/cuda/rowwise/host.h"

namespace turnout::cuda {
namespace {

template <bool kIsRegular, bool kIsBf16>
Halves<kIsRegular, kIsBf16> halves_of(const Tensor& tensor) {
  if (!tensor) return {};
  const int last = tensor.ndim() - 1;
  const Index half = tensor.size(last) / 2;
  return {strided_heads_of(tensor.slice(last, 0, half)),
          strided_heads_of(tensor.slice(last, half, half))};
}

bool is_regular_rotation(const HeadRotation& rotation, std::initializer_list<Tensor> all_heads) {
  const auto is_regular = [](const Tensor& heads) {
    return heads.dtype() == DType::bf16 && heads.size(2) % (2 * Index{kPackElements}) == 0 &&
           has_aligned_rows(heads);
  };
  return std::ranges::all_of(all_heads, is_regular) && has_aligned_rows(rotation.table) &&
         has_aligned_rows(rotation.weight);
}

RotaryPositions rotary_positions_of(const Context& context, const HeadRotation& rotation) {
  return {pointer<Index>(rotation.positions), rotation.table.size(0),
          Gpu::of(context).error_flag()};
}

template <bool kIsRegular>
HeadTurner<kIsRegular> head_turner_of(const Context& context, const HeadRotation& rotation,
                                      const Shape& shape) {
  const Index items = shape[0] * shape[1], half = shape[2] / 2;
  require(items < Index{1} << 31, "{} tokens of {} heads are more than a GPU rotates at once",
          shape[0], shape[1]);
  int lane_bits = 0;
  while (1 << lane_bits < simt::kWarp && kPackElements << lane_bits < half) ++lane_bits;
  return {halves_of<kIsRegular, false>(rotation.table),
          halves_of<kIsRegular, false>(rotation.weight),
          rotary_positions_of(context, rotation),
          static_cast<int>(items),
          static_cast<int>(shape[1]),
          static_cast<int>(half),
          lane_bits,
          rotation.epsilon};
}

template <class Kernel>
void launch_head_teams(const Context& context, Index teams, const Kernel& kernel) {
  launch(context, {ceil_div(teams << kernel.turner.lane_bits, Kernel::kThreads)}, kernel);
}

void rotate_halves(const Context& context, const HeadRotation& rotation, float sign,
                   const Tensor& input, const Tensor& out) {
  const auto start = [&]<bool kIsRegular>() {
    launch_head_teams(
        context, input.size(0) * input.size(1),
        RotateHalves<kIsRegular>{head_turner_of<kIsRegular>(context, rotation, input.shape()),
                                 halves_of<kIsRegular, true>(input),
                                 halves_of<kIsRegular, true>(out), sign});
  };
  is_regular_rotation(rotation, {input, out}) ? start.operator()<true>()
                                              : start.operator()<false>();
}

}  // namespace

void rotate_heads_forward(Context& context, const HeadRotation& rotation, const Tensor& input,
                          const Tensor& out) {
  rotate_halves(context, rotation, 1, input, out);
}

void rotate_heads_backward(Context& context, const HeadRotation& rotation, const Tensor& input,
                           const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight,
                           Write write) {
  if (!rotation.weight) return rotate_halves(context, rotation, -1, d_out, d_input);
  const Arena::Scope scope(context.workspace());
  const Index teams = ceil_div(input.size(0) * input.size(1), RotateHalvesBackward<true>::kRun);
  const Tensor partials =
      d_weight ? context.workspace().allocate("partial sums", DType::f32, {teams, input.size(2)})
               : Tensor{};
  const auto start = [&]<bool kIsRegular>() {
    launch_head_teams(
        context, teams,
        RotateHalvesBackward<kIsRegular>{
            head_turner_of<kIsRegular>(context, rotation, input.shape()),
            halves_of<kIsRegular, true>(input), halves_of<kIsRegular, true>(d_out),
            halves_of<kIsRegular, true>(d_input), halves_of<kIsRegular, false>(partials)});
  };
  is_regular_rotation(rotation, {input, d_out, d_input}) ? start.operator()<true>()
                                                         : start.operator()<false>();
  if (d_weight) sum_column_products(context, partials, {}, d_weight, write);
}

void rotate_in_place(Context& context, const HeadRotation& rotation, Pairing pairing,
                     RopeDirection direction, const Tensor& heads) {
  const float sign = direction == RopeDirection::forward ? 1 : -1;
  if (pairing == Pairing::halves) {
    return rotate_halves(context, {{}, rotation.table, rotation.positions}, sign, heads, heads);
  }
  const Index head_packs = ceil_div(heads.size(2), kPackElements);
  launch_each_cell(
      context, heads.size(0), heads.size(1) * head_packs,
      RotateNeighbours{strided_heads_of(heads), rows_of(rotation.table),
                       rotary_positions_of(context, rotation), static_cast<int>(head_packs), sign});
}

}  // namespace turnout::cuda
