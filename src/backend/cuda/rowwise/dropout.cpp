#include "backend/cuda/rowwise/dropout.h"

#include "backend/cuda/rowwise/host.h"

namespace turnout::cuda {

void apply_mask(Context& context, const DropoutMask& mask, const Tensor& input, const Tensor& out,
                Write write) {
  const Index width = input.size(1);
  launch_each_cell(
      context, input.size(0), ceil_div(width, kPackElements),
      MaskPack{rows_of(input), rows_of(out), mask.draws(width), pointer<Index>(mask.token_indices),
               pointer<Index>(mask.row_token), write == Write::accumulate});
}

}  // namespace turnout::cuda
