#include "backend/cuda/rowwise/elementwise.h"

#include "backend/cuda/rowwise/host.h"

namespace turnout::cuda {
namespace {

// Launches `step_of(input, out)` for each pack. A long misaligned slice goes in two parts, so that
// all but its first few elements take wide accesses.
template <class StepOf>
void launch_each_flat_pack(const Context& context, const Tensor& input, const Tensor& out,
                           const StepOf& step_of) {
  constexpr Index kWorthALaunch = 4096;
  const Index size = out.elements();
  const Index lead =
      size < kWorthALaunch ? 0 : std::max<Index>(elements_before_boundary({input, out}), 0);
  for (const auto& [first, count] : {std::pair<Index, Index>{0, lead}, {lead, size - lead}}) {
    launch_each(context, ceil_div(count, kPackElements),
                step_of(rows_of(input.flattened().slice(0, first, count)),
                        rows_of(out.flattened().slice(0, first, count))));
  }
}

}  // namespace

void copy(Context& context, const Tensor& input, const Tensor& out, Write write) {
  launch_each_flat_pack(context, input, out, [&](const Rows& from, const Rows& to) {
    return ScalePack{from, to, 1, write == Write::accumulate};
  });
}

void copy_part(Context& context, const Tensor& input, const Tensor& out) {
  const Index from = input.ndim() == 3 ? input.size(1) : 1, to = out.ndim() == 3 ? out.size(1) : 1;
  const Index head_packs = ceil_div(out.size(out.ndim() - 1), kPackElements);
  CopyHeads step{strided_heads_of(input), strided_heads_of(out), static_cast<int>(head_packs),
                 static_cast<int>(from > to ? from : 1)};
  if (from == 1) step.input.head_stride = 0;
  launch_each_cell(context, out.size(0), to * head_packs, step);
}

void scale_in_place(Context& context, const Tensor& tensor, float factor) {
  launch_each_flat_pack(context, tensor, tensor, [&](const Rows& from, const Rows& to) {
    return ScalePack{from, to, factor, false};
  });
}

void fill(Context& context, const Tensor& out, float value) {
  if (std::bit_cast<std::uint32_t>(value) == 0) return set_bytes(context, out, 0);
  if (out.dtype() == DType::i64) {
    return launch_each(context, out.elements(),
                       FillInteger{pointer<Index>(out), static_cast<Index>(value)});
  }
  launch_each_flat_pack(context, out, out,
                        [&](const Rows& /*from*/, const Rows& to) { return FillPack{to, value}; });
}

}  // namespace turnout::cuda
